"""The cross-validated search over the `booster` grid and the number of rounds."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.heads.base import ValidationSplit
from leaffold.core.heads.xgboost.params import BoosterParams
from leaffold.core.heads.xgboost.trainer import Trial, ValidationResult, XGBoostTrainer
from leaffold.core.metrics_schema import BoosterSearch, BoosterTrial

if TYPE_CHECKING:
    from xgboost import Booster

    from leaffold.config.booster import BoosterConfig

_MAX_ROUNDS = 3000
# A round adds one tree per output, so this bounds the model's size when there are many classes.
_MAX_TREES = 12_000
_MAX_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_ROUNDS_WITHOUT_VALIDATION = 30
# Each validated booster lacked a fold. With that fold, the best number of rounds is a little higher.
_REFIT_ROUNDS_FACTOR = 1.15


@dataclass
class SearchResult:
    """The trial and the number of rounds to train. If nothing was validated, `margins` is NaN and the rest is None."""

    trial: Trial
    rounds: int
    margins: np.ndarray
    first_fold_booster: "Booster | None" = None
    metrics: BoosterSearch | None = None


def search_params(
    trainer: XGBoostTrainer,
    trial: Trial,
    grid: list[BoosterParams],
    splits: list[ValidationSplit],
    settings: "BoosterConfig",
) -> SearchResult:
    """Return `trial` with the best of `grid`. After `search_seconds`, the remaining grid points are skipped."""
    shard = trainer.shard
    has_alternatives = len(grid) > 1 or len(settings.n_estimators) != 1 or settings.early_stopping_rounds
    if not splits or not has_alternatives:
        rounds = max(settings.n_estimators, default=_ROUNDS_WITHOUT_VALIDATION)
        return SearchResult(trial, rounds, np.full((len(shard), shard.target.output_count), np.nan))

    deadline = time.monotonic() + settings.search_seconds
    best_trial = replace(trial, params=grid[0])
    best = _validate_trial(trainer, best_trial, splits, settings, deadline=None)
    summaries = [_summarize_trial(grid[0], grid, best)]
    for params in grid[1:]:
        if shard.communicator.allreduce_any(time.monotonic() > deadline):
            break
        candidate = replace(trial, params=params)
        validation = _validate_trial(trainer, candidate, splits, settings, deadline)
        summaries.append(_summarize_trial(params, grid, validation))
        if validation.is_better_than(best):
            best_trial = candidate
            best = validation

    rounds = best.rounds if settings.n_estimators else round(best.rounds * _REFIT_ROUNDS_FACTOR)
    metrics = BoosterSearch(
        folds=len(splits), trials=summaries, untried=len(grid) - len(summaries), higher_is_better=best.higher_is_better
    )
    return SearchResult(best_trial, rounds, best.margins, best.first_booster, metrics)


def _validate_trial(
    trainer: XGBoostTrainer,
    trial: Trial,
    splits: list[ValidationSplit],
    settings: "BoosterConfig",
    deadline: float | None,
) -> ValidationResult:
    patience = settings.early_stopping_rounds
    if settings.n_estimators:
        max_rounds = max(settings.n_estimators)
    else:
        max_rounds = min(_MAX_ROUNDS, _MAX_TREES // trainer.shard.target.output_count)
        if patience == 0:
            max_rounds = min(max_rounds, _MAX_ROUNDS_WITHOUT_EARLY_STOPPING)
        elif patience is None:
            patience = int(np.clip(1.5 / trial.params["learning_rate"], 10, 100))
    candidate_rounds = () if patience else settings.n_estimators
    return trainer.cross_validate(trial, splits, max_rounds, patience, candidate_rounds, deadline)


def _summarize_trial(params: BoosterParams, grid: list[BoosterParams], validation: ValidationResult) -> BoosterTrial:
    varied_params = {key: value for key, value in params.items() if any(other[key] != value for other in grid)}
    return BoosterTrial(params=varied_params, trees=validation.rounds, loss=validation.metric, curve=validation.curve)
