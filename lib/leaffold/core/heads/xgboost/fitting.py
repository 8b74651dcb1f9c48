"""The steps of an XGBoost fit: feature selection, the parameter search, and training with and without the holdout."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.features.dates import GROUP as DATES
from leaffold.core.features.linear import JOINT, MANY_CLASSES
from leaffold.core.heads.base import HeadFeatures, HeadFitResult, ValidationSplit, build_validation_splits
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.heads.xgboost.params import BoosterParams, get_default_params, validate_constraints, validate_labels
from leaffold.core.heads.xgboost.search import SearchResult, search_params
from leaffold.core.heads.xgboost.selection import JOINT_GROUPS, select_features
from leaffold.core.heads.xgboost.threads import open_parallel_map
from leaffold.core.heads.xgboost.trainer import Trial, XGBoostTrainer
from leaffold.core.metrics_schema import HeadMetrics
from leaffold.core.serialization import EmbeddedFile
from leaffold.core.tasks.target import Target
from leaffold.core.trees import xgboost_trees

if TYPE_CHECKING:
    from xgboost import Booster

    from leaffold.config import Config

# A round adds one tree per output and fold, so this limits the folds when there are many classes.
_MAX_TREES_PER_ROUND = 45
_LARGE_ROW_COUNT = 100_000


def fit_xgboost_head(
    shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
) -> HeadFitResult:
    """See `HeadLearner.fit`. The head is an `XGBoostHead`, and `features.leaves` is not read."""
    default_params = get_default_params(shard)
    grid = [default_params | params for params in config.booster.expand_grid()]
    if reference_fit is None:
        validate_labels(shard, grid)
        validate_constraints(grid[0], features.encoder.columns)
    features = _drop_incompatible_groups(features, grid)
    trainer = XGBoostTrainer(shard, features)
    max_split_count = max(1, _MAX_TREES_PER_ROUND // shard.target.output_count)
    splits = build_validation_splits(shard, np.ones(len(shard), bool))[:max_split_count]
    if reference_fit is None:
        return _fit_model(trainer, features, grid, splits, config)
    return _fit_baseline(trainer, features, reference_fit.metrics["booster"], splits[:1], config)


def _fit_model(
    trainer: XGBoostTrainer,
    features: HeadFeatures,
    grid: list[BoosterParams],
    splits: list[ValidationSplit],
    config: "Config",
) -> HeadFitResult:
    metrics = HeadMetrics()
    trial = _create_initial_trial(features, grid, trainer.shard.target)
    if config.head.select and splits:
        trial, metrics["choices"] = select_features(trainer, trial, features)

    search = search_params(trainer, trial, grid, splits, config.booster)
    if search.metrics:
        metrics["cross_validation"] = search.metrics
    metrics |= HeadMetrics(trees=search.rounds, booster=search.trial.params, head_columns=search.trial.columns)

    folds = trainer.shard.folds
    evaluation_head, final_head = _train_heads(trainer, search, splits, refit=folds.has_holdout and folds.refit)
    return HeadFitResult(final_head, _add_holdout_margins(search.margins, evaluation_head, trainer.shard), metrics)


def _fit_baseline(
    trainer: XGBoostTrainer,
    features: HeadFeatures,
    params: BoosterParams,
    splits: list[ValidationSplit],
    config: "Config",
) -> HeadFitResult:
    """With `params` fixed, decide only on the joint model and the number of rounds. There is no refit."""
    trial = _create_initial_trial(features, [params], trainer.shard.target)
    if config.head.select and splits:
        trial, _ = select_features(trainer, trial, features, joint_only=True)
    search = search_params(trainer, trial, [params], splits, config.booster)
    evaluation_head, _ = _train_heads(trainer, search, splits, refit=False)
    return HeadFitResult(evaluation_head, _add_holdout_margins(search.margins, evaluation_head, trainer.shard))


def _drop_incompatible_groups(features: HeadFeatures, grid: list[BoosterParams]) -> HeadFeatures:
    """Drop the columns that would break the guarantees of stumps or constraints.

    The joint model mixes the input columns, and a date part is not monotone in its date.
    """
    groups: list[str] = []
    if "monotone_constraints" in grid[0]:
        groups = [*JOINT_GROUPS, DATES]
    elif "interaction_constraints" in grid[0] or all(params["max_depth"] == 1 for params in grid):
        groups = [*JOINT_GROUPS]
    return features.drop_columns([name for group in groups for name in features.groups.get(group, [])])


def _create_initial_trial(features: HeadFeatures, grid: list[BoosterParams], target: Target) -> Trial:
    """Return the trial with all columns. It starts from the joint model's margins if every grid point allows that."""
    forbids_base_margin = any(params["max_depth"] == 1 or {"objective", "base_score"} & set(params) for params in grid)
    base_margin_columns = [] if forbids_base_margin else features.groups.get(JOINT, [])
    trial = Trial(grid[0], features.encoder.columns, base_margin_columns)
    if base_margin_columns and target.output_count > MANY_CLASSES:
        # The base margin already has the information of these columns.
        return trial.drop_columns([spec.name for spec in features.features if spec.in_joint])
    return trial


def _train_heads(
    trainer: XGBoostTrainer, search: SearchResult, splits: list[ValidationSplit], *, refit: bool
) -> tuple[XGBoostHead, XGBoostHead]:
    """Return the evaluation head, which has not seen the holdout, and the final head, which has if `refit` is set."""
    shard = trainer.shard
    evaluation_booster = None
    if search.first_fold_booster is not None and _can_reuse_cv_booster(shard, splits[0]):
        evaluation_booster = search.first_fold_booster

    training_masks = []
    if evaluation_booster is None:
        training_masks.append(~shard.in_holdout)
    if refit:
        training_masks.append(np.ones(len(shard), bool))
    # Each concurrent booster needs a separate copy of the rows.
    concurrency = len(training_masks) if len(shard) < _LARGE_ROW_COUNT else 1
    with open_parallel_map(shard, concurrency) as parallel_map:
        boosters = list(parallel_map(lambda mask: trainer.train(search.trial, mask, search.rounds), training_masks))

    if evaluation_booster is None:
        evaluation_booster = boosters[0]
    evaluation_head = _create_head(trainer, search.trial, evaluation_booster)
    final_head = _create_head(trainer, search.trial, boosters[-1]) if refit else evaluation_head
    return evaluation_head, final_head


def _can_reuse_cv_booster(shard: DataShard, split: ValidationSplit) -> bool:
    """Return whether the booster of `split` can give the holdout metrics. With many rows, one fold changes little."""
    folds = shard.folds
    if not folds.has_holdout or not folds.refit or folds.time:
        return False
    return shard.allreduce_count(split.train_mask) >= _LARGE_ROW_COUNT


def _create_head(trainer: XGBoostTrainer, trial: Trial, booster: "Booster") -> XGBoostHead:
    target = trainer.shard.target
    forest = xgboost_trees.parse_booster(booster)
    if trial.base_margin_columns:
        forest = replace(forest, base_score=np.zeros_like(forest.base_score))
    return XGBoostHead(
        encoder=trainer.encoder.select_columns(trial.columns),
        base_margin_columns=trial.base_margin_columns,
        target=target,
        objective=trial.params.get("objective", target.task.xgboost_objective),
        forest=forest,
        booster=EmbeddedFile("head.ubj", bytes(booster.save_raw("ubj"))),
        base_margin_offset=trial.base_margin_offset,
    )


def _add_holdout_margins(margins: np.ndarray, evaluation_head: XGBoostHead, shard: DataShard) -> np.ndarray:
    """Fill the holdout rows of `margins` in place, and return it."""
    if shard.folds.has_holdout:
        margins[shard.in_holdout] = evaluation_head.predict_margins(shard.table.filter(shard.in_holdout))
    return margins
