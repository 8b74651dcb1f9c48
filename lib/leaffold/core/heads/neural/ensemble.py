"""The base of the neural heads: a member per validation fold, then one on all rows, and their weighted mean."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import (
    HeadFeatures,
    HeadFitResult,
    HeadLearner,
    build_validation_splits,
    get_seen_mask,
    mark_seen_rows,
)
from leaffold.core.heads.neural.network import Network, NetworkHead
from leaffold.core.heads.preprocessor import fit_preprocessor
from leaffold.core.metrics_schema import HeadMetrics, NetworkMetrics, NetworkValidation
from leaffold.core.tasks.target import Target
from leaffold.errors import import_extra

if TYPE_CHECKING:
    from leaffold.config import Config
    from leaffold.config.head import NetworkConfig
    from leaffold.core.heads.neural.trainer import NetworkTrainer

_EPOCHS_WITHOUT_VALIDATION = 2
# Networks do better from the label's mean than from the scores, until there are too many classes to relearn them.
_MAX_OUTPUTS_WITHOUT_BASE_MARGIN = 16


@dataclass
class EnsembleMember:
    """The networks that were kept and, per stage, its epoch count and its validation loss after each epoch."""

    stages: list[Network]
    epochs: list[int]
    curves: list[list[float]]


class NetworkEnsembleLearner(HeadLearner):
    """A subclass defines how one member is trained. `metrics_key` is the head's key in metrics.json."""

    metrics_key: Literal["leafnet", "boosted_leafnet"]

    @abstractmethod
    def count_stages(self, settings: "NetworkConfig") -> int:
        """Return the maximum number of networks in a member."""

    @abstractmethod
    def train_member(
        self,
        trainer: "NetworkTrainer",
        train_mask: np.ndarray,
        valid_mask: np.ndarray | None,
        epochs: list[int],
        member_index: int,
    ) -> EnsembleMember:
        """Train each stage for its `epochs`, with early stopping if there is a `valid_mask`."""

    def validate(self, config: "Config", target: Target) -> None:
        import_extra("torch", "torch")

    def uses_leaves(self, config: "Config") -> bool:
        return True

    def get_worker_packages(self, config: "Config") -> list[str]:
        return ["torch"]

    def fit(
        self, shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
    ) -> HeadFitResult:
        self.validate(config, shard.target)
        # These modules import PyTorch, which is optional.
        from leaffold.core.heads.neural.torch_distributed import open_process_group, select_device
        from leaffold.core.heads.neural.trainer import NetworkTrainer

        shard = mark_seen_rows(shard, features.leaves)
        use_base_margin = shard.target.output_count > _MAX_OUTPUTS_WITHOUT_BASE_MARGIN
        preprocessor = fit_preprocessor(shard, features, use_base_margin=use_base_margin)
        inputs = preprocessor.transform(shard.table, get_seen_mask(shard))
        settings = config.head.network
        device = select_device(settings.device, shard.communicator)
        with open_process_group(shard.communicator) as allreduce_sum:
            trainer = NetworkTrainer(shard, preprocessor, inputs, settings, device, allreduce_sum)
            return self._fit_ensemble(trainer, is_baseline=reference_fit is not None)

    def _fit_ensemble(self, trainer: "NetworkTrainer", *, is_baseline: bool) -> HeadFitResult:
        shard = trainer.shard
        max_epochs = [trainer.settings.epochs] * self.count_stages(trainer.settings)
        all_rows = np.ones(len(shard), bool)
        margins = np.full(trainer.base_margins.shape, np.nan)
        members: list[EnsembleMember] = []
        row_counts: list[int] = []

        def add_member(train_mask: np.ndarray, valid_mask: np.ndarray | None, epochs: list[int]) -> None:
            members.append(self.train_member(trainer, train_mask, valid_mask, epochs, len(members)))
            row_counts.append(shard.allreduce_count(train_mask))

        def fill_margins(networks: list[Network], mask: np.ndarray) -> None:
            margins[mask] = trainer.add_network_outputs(networks, trainer.base_margins, mask)[mask]

        max_split_count = 1 if is_baseline else trainer.settings.folds
        for split in build_validation_splits(shard, all_rows)[:max_split_count]:
            add_member(split.train_mask, split.valid_mask, max_epochs)
            fill_margins(members[-1].stages, split.valid_mask)
        epochs = _select_epochs(members, max_epochs)
        metrics = HeadMetrics()
        metrics[self.metrics_key] = NetworkMetrics(
            device=trainer.device.type,
            validation_rows=shard.allreduce_count(~np.isnan(margins[:, 0])),
            validation=[NetworkValidation(epochs=member.epochs, curves=member.curves) for member in members],
            epochs=epochs,
        )

        add_member(~shard.in_holdout, None, epochs)
        if shard.folds.has_holdout:
            networks = [network for stages in _weight_members(members, row_counts) for network in stages]
            fill_margins(networks, shard.in_holdout)
            if shard.folds.refit and not is_baseline:
                add_member(all_rows, None, epochs)
        return HeadFitResult(NetworkHead(trainer.preprocessor, _weight_members(members, row_counts)), margins, metrics)


def _select_epochs(members: list[EnsembleMember], max_epochs: list[int]) -> list[int]:
    """Return per stage the mean epoch count of the members that kept it, or 0 if at least half of them dropped it."""
    if not members:
        return [min(count, _EPOCHS_WITHOUT_VALIDATION) for count in max_epochs]
    epochs_by_stage = np.array([member.epochs for member in members]).T
    return [round(counts[counts > 0].mean()) if (counts > 0).mean() > 0.5 else 0 for counts in epochs_by_stage]


def _weight_members(members: list[EnsembleMember], row_counts: list[int]) -> list[list[Network]]:
    """Weight each member by its training row count. With a time column, the early folds have few rows."""
    total_count = max(1, sum(row_counts))
    return [
        [replace(network, output_weight=network.output_weight * row_count / total_count) for network in member.stages]
        for member, row_count in zip(members, row_counts, strict=True)
    ]
