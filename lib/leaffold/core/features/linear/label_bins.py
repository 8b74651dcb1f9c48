"""A classifier of the quantile bin that a numeric label falls in. The docs and the output columns call a bin a band.

Unlike a regression, it can learn a word that marks only one end of the range, or only the middle.
"""

from dataclasses import dataclass, replace

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.linear.crossfit import LinearModel
from leaffold.core.linear.matrices import Matrix
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

_QUANTILES = (0.08, 0.3, 0.7, 0.92)
_QUANTILE_SAMPLE_ROWS = 20_000
_MIN_DISTINCT_LABELS = 3


@serializable("label_bands")
@dataclass
class LabelBinClassifier:
    """`model` reads the blocks that `inputs` indexes. `means` is the label's mean, as [cross-fitted models, bins]."""

    inputs: list[int]
    model: LinearModel
    means: np.ndarray

    @property
    def target(self) -> Target:
        return _create_bin_target(self.means.shape[1])

    @property
    def column_names(self) -> list[str]:
        """The names of the columns of `predict_bins`."""
        return [*self.target.get_score_names("band"), "band_mean"]

    def predict_bins(self, blocks: list[Matrix], model_indices: np.ndarray) -> np.ndarray:
        """Return each bin's probability, and the expected label."""
        margins = self.model.predict_margins([blocks[index] for index in self.inputs], model_indices)
        probabilities = self.target.task.to_scores(margins)
        expected_labels = (probabilities * self.means[model_indices]).sum(axis=1)
        return np.column_stack([probabilities, expected_labels])


def bin_labels(shard: DataShard) -> DataShard | None:
    """Return `shard` with each label's bin as its class, or None with too few distinct labels or no validation.

    This is a collective call.
    """
    sample_mask = shard.allreduce_sample_mask(~shard.in_holdout, _QUANTILE_SAMPLE_ROWS)
    sample = np.concatenate(shard.communicator.allgather(shard.y[sample_mask]))
    distinct_labels = np.unique(sample)
    if len(distinct_labels) < _MIN_DISTINCT_LABELS or not shard.folds.has_validation:
        return None
    if len(distinct_labels) <= len(_QUANTILES) + 1:
        edges = distinct_labels[:-1]
    else:
        edges = np.unique(np.quantile(sample, _QUANTILES, method="lower").clip(max=distinct_labels[-2]))
    bins = np.searchsorted(edges, shard.y).astype(float)
    return replace(shard, y=bins, target=_create_bin_target(len(edges) + 1))


def allreduce_bin_means(shard: DataShard, binned_shard: DataShard) -> np.ndarray:
    """Return [cross-fitted models, bins]: the label's mean in each bin, over each model's training rows."""
    labels_and_ones = np.column_stack([shard.y, np.ones(len(shard))])
    bin_count = binned_shard.target.output_count
    totals = shard.allreduce_totals_by_model(binned_shard.y.astype(np.intp), bin_count, labels_and_ones)
    return totals[..., 0] / totals[..., 1].clip(1e-30)


def _create_bin_target(bin_count: int) -> Target:
    return Target("band", "multiclass", list(range(bin_count)))
