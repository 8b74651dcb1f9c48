"""Backward elimination of the optional inputs, by cross-validating fast boosters without each in turn."""

from dataclasses import replace

import numpy as np

from leaffold.core.features.linear import JOINT, JOINT_PARTS, LABEL_BANDS, MANY_CLASSES
from leaffold.core.heads.base import VALIDATION_ROWS, HeadFeatures, ValidationSplit, build_validation_splits
from leaffold.core.heads.xgboost.trainer import Trial, ValidationResult, XGBoostTrainer
from leaffold.core.metrics_schema import FeatureChoice

# The feature groups that are computed from the joint model's inputs.
JOINT_GROUPS = (JOINT, JOINT_PARTS, LABEL_BANDS)
# Beside the feature groups, these three are options of the selection.
BASE_MARGIN = "start_from_joint"
# The base margin and the joint model's columns substitute for each other, so they are also removed together.
ANY_JOINT = "any_joint"
# Text scores whose correlation with the label is under `_MIN_CORRELATION_Z` standard errors.
WEAK_SCORES = "weak_text_scores"

_MIN_CORRELATION_Z = 3
_MAX_ROWS = 60_000
# With `joint_only` the choice affects only a baseline's metrics, so it validates on fewer rows.
_BASELINE_VALIDATION_ROWS = 1000
_MAX_INPUT_COLUMNS = 64
_MAX_ROUNDS = 300
# A round adds one tree per output and fold, so this limits the folds when there are many classes.
_MAX_TREES_PER_ROUND = 18
_PATIENCE = 10
_FAST_PARAMS = {"learning_rate": 0.15, "max_bin": 64}


def select_features(
    trainer: XGBoostTrainer, trial: Trial, features: HeadFeatures, *, joint_only: bool = False
) -> tuple[Trial, dict[str, FeatureChoice]]:
    """Return `trial` without the options that do not improve validation, and the evidence for each option.

    With `joint_only`, the only option is whether to use the joint model at all. This is a collective call.
    """
    groups = features.groups
    if weak_scores := _find_weak_scores(trainer, trial, features):
        groups = {WEAK_SCORES: weak_scores} | groups
    splits = _build_sampled_splits(trainer, _BASELINE_VALIDATION_ROWS if joint_only else VALIDATION_ROWS)
    options = _list_options(trial, groups, joint_only=joint_only)
    if not splits or not options:
        return trial, {}

    skipped_columns = _find_low_gain_columns(trainer, trial, features, splits[0])
    validation = _validate_fast(trainer, trial.drop_columns(skipped_columns), splits)
    validated_trials = [trial]
    choices: dict[str, FeatureChoice] = {}
    for option in options:
        reduced_trial = _remove_option(trial, option, groups)
        if reduced_trial in validated_trials:
            continue
        validated_trials.append(reduced_trial)
        reduced_validation = _validate_fast(trainer, reduced_trial.drop_columns(skipped_columns), splits)
        is_useful = validation.is_better_than(reduced_validation)
        if option == ANY_JOINT and not is_useful:
            for name in choices.keys() & {BASE_MARGIN, *JOINT_GROUPS}:
                choices[name]["used"] = False
                choices[name]["why"] = "Validation was no better with any part of the joint model."
        choices[option] = FeatureChoice(
            used=is_useful,
            loss_with=validation.metric,
            loss_without=reduced_validation.metric,
            why=f"Validation was {'better' if is_useful else 'no better'} with it.",
        )
        if not is_useful:
            trial = reduced_trial
            validation = reduced_validation
    return trial, choices


def _build_sampled_splits(trainer: XGBoostTrainer, min_validation_rows: int) -> list[ValidationSplit]:
    shard = trainer.shard
    output_count = shard.target.output_count
    sample_mask = shard.allreduce_sample_mask(~shard.in_holdout, _MAX_ROWS // max(1, output_count // 4))
    max_split_count = max(1, _MAX_TREES_PER_ROUND // output_count)
    return build_validation_splits(shard, sample_mask, min_validation_rows)[:max_split_count]


def _list_options(trial: Trial, groups: dict[str, list[str]], *, joint_only: bool) -> list[str]:
    """Return what can be removed from `trial`, in the order in which to try it."""
    columns = set(trial.columns)
    options = []
    if not joint_only:
        if trial.base_margin_columns:
            options.append(BASE_MARGIN)
        options += [group for group in reversed(groups) if columns.intersection(groups[group])]
    if trial.base_margin_columns or columns.intersection(_get_joint_columns(groups)):
        options.append(ANY_JOINT)
    return options


def _remove_option(trial: Trial, option: str, groups: dict[str, list[str]]) -> Trial:
    if option == BASE_MARGIN:
        return replace(trial, base_margin_columns=[])
    if option == ANY_JOINT:
        return replace(trial.drop_columns(_get_joint_columns(groups)), base_margin_columns=[])
    return trial.drop_columns(groups[option])


def _get_joint_columns(groups: dict[str, list[str]]) -> list[str]:
    return [name for group in JOINT_GROUPS for name in groups.get(group, [])]


def _validate_fast(trainer: XGBoostTrainer, trial: Trial, splits: list[ValidationSplit]) -> ValidationResult:
    max_rounds = int(_MAX_ROUNDS / np.sqrt(trainer.shard.target.output_count))
    return trainer.cross_validate(replace(trial, params=trial.params | _FAST_PARAMS), splits, max_rounds, _PATIENCE)


def _find_low_gain_columns(
    trainer: XGBoostTrainer, trial: Trial, features: HeadFeatures, split: ValidationSplit
) -> list[str]:
    """Return all but the `_MAX_INPUT_COLUMNS` input columns of highest gain.

    They would take most of the selection's time, and stay in the head whatever it decides.
    """
    input_columns = trial.drop_columns(spec.name for spec in features.features).columns
    if len(input_columns) <= _MAX_INPUT_COLUMNS:
        return []
    # Beside the joint model, a column would show none of the gain that the model already takes from it.
    validation = _validate_fast(trainer, Trial(trial.params, input_columns, base_margin_columns=[]), [split])
    gains = validation.first_booster.get_score(importance_type="total_gain")
    ranking = sorted(range(len(input_columns)), key=lambda index: gains.get(f"f{index}", 0), reverse=True)
    ranking = trainer.shard.communicator.broadcast(ranking)
    return [input_columns[index] for index in ranking[_MAX_INPUT_COLUMNS:]]


def _find_weak_scores(trainer: XGBoostTrainer, trial: Trial, features: HeadFeatures) -> list[str]:
    """Return the text score columns of `trial` that have no significant positive correlation with any output."""
    shard = trainer.shard
    text_scores = {spec.name for spec in features.features if spec.from_text and spec.cross_fitted and not spec.group}
    names = [name for name in trial.columns if name in text_scores]
    if not names or shard.target.output_count > MANY_CLASSES:
        return []
    scores = trainer.x[:, [trainer.encoder.columns.index(name) for name in names]]
    mask = shard.allreduce_sample_mask(~shard.in_holdout & np.isfinite(scores).all(axis=1), _MAX_ROWS)
    columns = np.hstack([scores, shard.target.to_expected_scores(shard.y)])
    centered = columns - shard.allreduce_mean(columns, mask)
    standard_deviations = np.sqrt(shard.allreduce_mean(centered**2, mask)).clip(1e-30)
    standardized_scores, standardized_labels = np.hsplit((centered / standard_deviations)[mask], [len(names)])
    local_products = standardized_scores.T @ (standardized_labels * shard.weight[mask, None])
    products = shard.communicator.allreduce_sum(local_products)
    z_scores = products.max(axis=1) / np.sqrt(max(1, shard.allreduce_count(mask)))
    weak_names = [name for name, z_score in zip(names, z_scores, strict=True) if z_score < _MIN_CORRELATION_Z]
    return shard.communicator.broadcast(weak_names)
