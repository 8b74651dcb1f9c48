"""The leafnet head: one network, with an embedding for every leaf of every block."""

from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.heads.neural.ensemble import EnsembleMember, NetworkEnsembleLearner

if TYPE_CHECKING:
    from leaffold.config.head import NetworkConfig
    from leaffold.core.heads.neural.trainer import NetworkTrainer


class LeafNetLearner(NetworkEnsembleLearner):
    metrics_key = "leafnet"

    def count_stages(self, settings: "NetworkConfig") -> int:
        return 1

    def train_member(
        self,
        trainer: "NetworkTrainer",
        train_mask: np.ndarray,
        valid_mask: np.ndarray | None,
        epochs: list[int],
        member_index: int,
    ) -> EnsembleMember:
        trees = np.arange(trainer.inputs.leaf_ids.shape[1])
        result = trainer.train(trees, trainer.base_margins, train_mask, valid_mask, epochs[0], seed=(member_index, 0))
        return EnsembleMember([result.network], [result.epochs], [result.curve])
