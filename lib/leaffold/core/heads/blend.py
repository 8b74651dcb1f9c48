"""The blend head: the other heads' margins, mixed with the weights that minimize the validation loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import Head, HeadFeatures, HeadFitResult, HeadLearner
from leaffold.core.heads.stacking import fit_mixture_weights
from leaffold.core.metrics_schema import BlendMetrics, HeadMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

# Few validation rows give noisy weights, so the penalty on unequal weights is this constant over the row count.
_PENALTY_ROWS = 20.0
_MIN_WEIGHT = 1e-3


@serializable("blend_head")
@dataclass
class BlendHead:
    """`members` and `weights` are keyed by head kind. A member whose weight is zero is omitted."""

    members: dict[str, Head]
    weights: dict[str, float]

    @property
    def members_by_weight(self) -> list[Head]:
        """The members, in descending order of weight."""
        return [self.members[kind] for kind in sorted(self.members, key=lambda kind: -self.weights[kind])]

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        return np.sum([self.weights[kind] * head.predict_margins(table) for kind, head in self.members.items()], axis=0)


class BlendLearner(HeadLearner):
    """Fits each of `head.members`, which are keys of `learners`."""

    def __init__(self, learners: Mapping[str, HeadLearner]):
        self._learners = learners

    def fit(
        self, shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
    ) -> HeadFitResult:
        config = _force_booster_validation(config)
        references = reference_fit.member_fits if reference_fit else {}
        member_fits = {
            kind: self._learners[kind].fit(shard, features, config, references.get(kind))
            for kind in config.head.members
        }
        return blend_members(shard, member_fits)

    def validate(self, config: "Config", target: Target) -> None:
        for member in self._get_members(config):
            member.validate(config, target)

    def uses_leaves(self, config: "Config") -> bool:
        return any(member.uses_leaves(config) for member in self._get_members(config))

    def get_worker_packages(self, config: "Config") -> list[str]:
        return sorted({name for member in self._get_members(config) for name in member.get_worker_packages(config)})

    def _get_members(self, config: "Config") -> list[HeadLearner]:
        return [self._learners[kind] for kind in config.head.members]


def blend_members(shard: DataShard, member_fits: dict[str, HeadFitResult]) -> HeadFitResult:
    """Fit the weights on the rows that every member validated on. This is a collective call."""
    margins = np.stack([fit.margins for fit in member_fits.values()], axis=2)
    is_validated = ~shard.in_holdout & ~np.isnan(margins).any(axis=(1, 2))
    row_count = shard.allreduce_count(is_validated)
    weights = fit_mixture_weights(shard, margins, is_validated, penalty=_PENALTY_ROWS / max(1, row_count))
    weights = np.where(weights < _MIN_WEIGHT, 0, weights)
    weights /= weights.sum()
    weight_by_kind = dict(zip(member_fits, weights.tolist(), strict=True))

    metrics = HeadMetrics()
    for fit in member_fits.values():
        metrics |= fit.metrics
    metrics["blend"] = BlendMetrics(weights=weight_by_kind, validation_rows=row_count)
    if row_count:
        losses = shard.allreduce_mean(shard.target.task.compute_losses(margins, shard.y), is_validated)
        metrics["blend"]["losses"] = dict(zip(member_fits, losses.tolist(), strict=True))

    nonzero_weights = {kind: weight for kind, weight in weight_by_kind.items() if weight}
    head = BlendHead({kind: member_fits[kind].head for kind in nonzero_weights}, nonzero_weights)
    return HeadFitResult(head, margins @ weights, metrics, member_fits)


def _force_booster_validation(config: "Config") -> "Config":
    """Repeat a single `n_estimators`, for which the xgboost head would skip the validation that the weights need."""
    round_counts = config.booster.n_estimators
    if len(round_counts) != 1:
        return config
    booster = config.booster.model_copy(update={"n_estimators": [*round_counts, *round_counts]})
    return config.model_copy(update={"booster": booster})
