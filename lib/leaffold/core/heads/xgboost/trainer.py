"""Training XGBoost boosters on all workers, from rows that stay in memory between trials."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import HeadFeatures, ValidationSplit
from leaffold.core.heads.xgboost.params import BoosterParams, has_ranking_metric, to_positional_params
from leaffold.core.heads.xgboost.threads import open_parallel_map
from leaffold.core.runtime import spill
from leaffold.core.trees.xgboost_trees import get_feature_types, parse_version
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from xgboost import Booster, DMatrix

_WEIGHT_SCALED_PARAMS = ("min_child_weight", "reg_lambda", "reg_alpha", "gamma")
_COPY_BATCH_ROWS = 4096
_MAXIMIZED_METRIC_PREFIXES = ("auc", "map", "ndcg", "pre")
_MIN_BASE_SCORE = 1e-6


@dataclass(frozen=True)
class Trial:
    """The trees add to the margins of the scores in `base_margin_columns`, or without any to the label's mean."""

    params: BoosterParams
    columns: list[str]
    base_margin_columns: list[str]

    @property
    def positive_weight(self) -> float:
        return float(self.params.get("scale_pos_weight", 1))

    @property
    def base_margin_offset(self) -> float:
        """The shift of the optimal log odds under `scale_pos_weight`, which the base margin lacks."""
        return float(np.log(self.positive_weight))

    def drop_columns(self, columns: Iterable[str]) -> "Trial":
        """Return a copy whose trees do not split on `columns`. The base margin is unchanged."""
        dropped = set(columns)
        return replace(self, columns=[name for name in self.columns if name not in dropped])


@dataclass
class ValidationResult:
    """`curve` is the metric after each round, averaged over the folds. `margins` and `first_booster` use `rounds`."""

    curve: list[float]
    rounds: int
    margins: np.ndarray
    first_booster: "Booster"
    higher_is_better: bool

    @property
    def metric(self) -> float:
        return self.curve[self.rounds - 1]

    def is_better_than(self, other: "ValidationResult") -> bool:
        return self.metric > other.metric if self.higher_is_better else self.metric < other.metric


@dataclass
class _FoldBooster:
    booster: "Booster"
    train_matrix: "DMatrix"
    valid_matrix: "DMatrix"

    def train_round(self, round_index: int) -> tuple[str, float]:
        """Add a round, and return the validation metric's name and value."""
        self.booster.update(self.train_matrix, round_index)
        name, value = self.booster.eval(self.valid_matrix).rpartition("\teval-")[2].split(":")
        return name, float(value)


class XGBoostTrainer:
    """Holds a shard's feature matrix `x`. The constructor, `cross_validate` and `train` are collective calls."""

    def __init__(self, shard: DataShard, features: HeadFeatures):
        self.shard = shard
        self.encoder = features.encoder
        self.x = features.encoder.to_matrix(shard.table)
        self.weight_scale = 1.0
        self.base_score: float | None = None
        if not shard.target.task.is_classification:
            # XGBoost makes no split that gains less than a fixed amount, which a label in small units never reaches.
            # Scaling the weights, and the penalties with them, scales the gains and leaves the trees unchanged.
            _, standard_deviation = shard.allreduce_label_scale()
            if 1e-12 < standard_deviation < 0.1:
                self.weight_scale = standard_deviation**-2
        elif not shard.target.has_output_per_class:
            # XGBoost 3.0 fails to estimate `base_score` in a fold that lacks one of the two classes.
            positive_rate = shard.allreduce_mean(shard.y, ~shard.in_holdout)
            self.base_score = float(positive_rate.clip(_MIN_BASE_SCORE, 1 - _MIN_BASE_SCORE))

    def cross_validate(
        self,
        trial: Trial,
        splits: Sequence[ValidationSplit],
        max_rounds: int,
        patience: int | None,
        candidate_rounds: Sequence[int] = (),
        deadline: float | None = None,
    ) -> ValidationResult:
        """Train a booster per split in lockstep, so that all stop at the same round.

        The result has the best number of rounds, out of `candidate_rounds` if there are any. Training stops after
        `patience` rounds without improvement, or when `time.monotonic()` passes `deadline` on any worker.
        """
        curve: list[float] = []
        losses: list[float] = []
        best_index = 0
        with open_parallel_map(self.shard, len(splits)) as parallel_map:
            folds = list(parallel_map(lambda split: self._create_fold_booster(trial, split), splits))
            for round_index in range(max_rounds):
                names, values = zip(*parallel_map(_FoldBooster.train_round, folds, repeat(round_index)), strict=True)
                higher_is_better = names[0].startswith(_MAXIMIZED_METRIC_PREFIXES) and names[0] != "mape"
                curve.append(_average_metric(names[0], values))
                losses.append(-curve[-1] if higher_is_better else curve[-1])
                if losses[-1] < losses[best_index]:
                    best_index = round_index
                if patience and round_index - best_index >= patience:
                    break
                if deadline and self.shard.communicator.allreduce_any(time.monotonic() > deadline):
                    break
        rounds = best_index + 1
        if candidate_rounds:
            reached_rounds = (min(count, len(curve)) for count in candidate_rounds)
            rounds = min(reached_rounds, key=lambda count: losses[count - 1])
        margins = self._predict_out_of_fold(folds, splits, rounds)
        return ValidationResult(curve, rounds, margins, folds[0].booster[:rounds], higher_is_better)

    def train(self, trial: Trial, mask: np.ndarray, rounds: int) -> "Booster":
        import xgboost

        matrix = self._build_dmatrix(trial, mask)
        booster = xgboost.Booster(self._build_params(trial), [matrix])
        for round_index in range(rounds):
            booster.update(matrix, round_index)
        return booster

    def _create_fold_booster(self, trial: Trial, split: ValidationSplit) -> _FoldBooster:
        import xgboost

        train_matrix = self._build_dmatrix(trial, split.train_mask)
        valid_matrix = self._build_dmatrix(trial, split.valid_mask, for_validation=True)
        booster = xgboost.Booster(self._build_params(trial), [train_matrix, valid_matrix])
        return _FoldBooster(booster, train_matrix, valid_matrix)

    def _predict_out_of_fold(
        self, folds: Sequence[_FoldBooster], splits: Sequence[ValidationSplit], rounds: int
    ) -> np.ndarray:
        target = self.shard.target
        margins = np.full((len(self.shard), target.output_count), np.nan)
        for fold, split in zip(folds, splits, strict=True):
            scores = fold.booster.predict(fold.valid_matrix, iteration_range=(0, rounds))
            fold_margins = target.task.to_margins(scores.reshape(-1, target.output_count))
            # The slice drops the row that `_pad_empty_rows` may have added.
            margins[split.valid_mask] = fold_margins[: split.valid_mask.sum()]
        return margins

    def _build_params(self, trial: Trial) -> BoosterParams:
        import xgboost

        target = self.shard.target
        params: BoosterParams = {
            "objective": target.task.xgboost_objective,
            "nthread": self.shard.communicator.threads,
            "verbosity": 0,
            # In older releases, random numbers would depend on the thread, and on the other boosters that it trained.
            "seed_per_iteration": parse_version(xgboost.__version__) < [3, 5],
        }
        if target.has_output_per_class:
            params["num_class"] = target.output_count
        if self.base_score:
            extra_weight = self.base_score * (trial.positive_weight - 1)
            params["base_score"] = min((self.base_score + extra_weight) / (1 + extra_weight), 1 - _MIN_BASE_SCORE)
        if "objective" not in trial.params:
            params["eval_metric"] = target.task.xgboost_metric
        params |= to_positional_params(trial.params, trial.columns)
        for key in _WEIGHT_SCALED_PARAMS:
            if key in trial.params:
                params[key] = float(trial.params[key]) * self.weight_scale
        return params

    def _build_dmatrix(self, trial: Trial, mask: np.ndarray, *, for_validation: bool = False) -> "DMatrix":
        import xgboost

        shard = self.shard
        column_indices = [self.encoder.columns.index(name) for name in trial.columns]
        is_categorical = self.encoder.is_categorical
        weights = shard.weight[mask] * self.weight_scale
        if for_validation and not has_ranking_metric(trial.params):
            # XGBoost applies scale_pos_weight only to the gradients. Early stopping must measure the same loss.
            weights[shard.y[mask] == 1] *= trial.positive_weight
        options: dict[str, Any] = {
            "label": _pad_empty_rows(shard.y[mask], 1),
            "weight": _pad_empty_rows(weights, 0),
            "feature_types": get_feature_types([is_categorical[index] for index in column_indices]),
            "enable_categorical": True,
            "nthread": shard.communicator.threads,
        }
        if trial.base_margin_columns:
            scores = self._copy_submatrix(
                mask, [self.encoder.columns.index(name) for name in trial.base_margin_columns]
            )
            base_margins = shard.target.task.to_margins(scores) + trial.base_margin_offset
            options["base_margin"] = _pad_empty_rows(base_margins, 0)
        x = _pad_empty_rows(pad_empty_columns(self._copy_submatrix(mask, column_indices)), np.nan)
        # Trees score a validation set faster from raw values than from bins.
        if for_validation or trial.params.get("tree_method", "hist") != "hist":
            return xgboost.DMatrix(x, **options)
        return xgboost.QuantileDMatrix(x, max_bin=trial.params.get("max_bin", 256), **options)

    def _copy_submatrix(self, mask: np.ndarray, column_indices: list[int]) -> np.ndarray:
        """Copy in batches of rows, to avoid a full-size temporary array."""
        row_indices = np.flatnonzero(mask)
        submatrix = spill.allocate((len(row_indices), len(column_indices)), np.float32)
        for start in range(0, len(row_indices), _COPY_BATCH_ROWS):
            batch = slice(start, start + _COPY_BATCH_ROWS)
            submatrix[batch] = self.x.take(row_indices[batch], axis=0)[:, column_indices]
        return submatrix


def _average_metric(name: str, fold_values: Sequence[float]) -> float:
    """Return the mean of the finite values. A fold without a rare class has no AUC."""
    finite_values = [value for value in fold_values if np.isfinite(value)]
    if not finite_values:
        raise LeaffoldError(f"The metric {name} is undefined on these folds. Choose another.")
    return float(np.mean(finite_values))


def _pad_empty_rows(array: np.ndarray, fill_value: float) -> np.ndarray:
    """A worker with an empty matrix would skip collective calls, so it gets one row, whose weight is zero."""
    return array if len(array) else np.full((1, *array.shape[1:]), fill_value, array.dtype)


def pad_empty_columns(x: np.ndarray) -> np.ndarray:
    """Return `x`, or one constant column if it has none, since tree libraries require a feature."""
    return x if x.shape[1] else np.zeros((len(x), 1), np.float32)
