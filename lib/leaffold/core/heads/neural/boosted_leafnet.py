"""The boosted_leafnet head: a network per group of trees, each after the first a shrunken correction."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.heads.neural.ensemble import EnsembleMember, NetworkEnsembleLearner
from leaffold.core.leaves.leaf_set import LeafSet

if TYPE_CHECKING:
    from leaffold.config.head import NetworkConfig
    from leaffold.core.heads.neural.trainer import NetworkTrainer


class BoostedLeafNetLearner(NetworkEnsembleLearner):
    metrics_key = "boosted_leafnet"

    def count_stages(self, settings: "NetworkConfig") -> int:
        return settings.stages

    def train_member(
        self,
        trainer: "NetworkTrainer",
        train_mask: np.ndarray,
        valid_mask: np.ndarray | None,
        epochs: list[int],
        member_index: int,
    ) -> EnsembleMember:
        """A stage that does not lower the validation loss is dropped, and its epoch count is zero."""
        member = EnsembleMember(stages=[], epochs=[], curves=[])
        scored_mask = train_mask if valid_mask is None else train_mask | valid_mask
        margins = trainer.base_margins
        best_loss = math.inf
        for stage, trees in enumerate(group_trees(trainer.preprocessor.leaves, len(epochs))):
            result = trainer.train(trees, margins, train_mask, valid_mask, epochs[stage], seed=(member_index, stage))
            # If the first stage were shrunk too, a few stages would never reach the label's full range.
            network = replace(result.network, output_weight=trainer.settings.shrinkage if stage else 1.0)
            new_margins = trainer.add_network_outputs([network], margins, scored_mask)
            loss = math.inf if valid_mask is None else trainer.allreduce_loss(new_margins, valid_mask)
            if result.epochs and (valid_mask is None or trainer.shard.communicator.allreduce_any(loss < best_loss)):
                margins = new_margins
                best_loss = loss
                member.stages.append(network)
                member.epochs.append(result.epochs)
            else:
                member.epochs.append(0)
            member.curves.append(result.curve)
        return member


def group_trees(leaves: LeafSet, stage_count: int) -> list[np.ndarray]:
    """Return the tree indices of each stage: the next contiguous range of every block's trees."""
    stages_by_block = [np.arange(tree_count) * stage_count // tree_count for tree_count in leaves.tree_counts.values()]
    stage_by_tree = np.concatenate([np.zeros(0, int), *stages_by_block])
    return [np.flatnonzero(stage_by_tree == stage) for stage in range(stage_count)]
