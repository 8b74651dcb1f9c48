"""Categories and numbers as sparse columns for a linear model."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.shard import DataShard
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.runtime.jit import kernel
from leaffold.core.serialization import serializable

_KNOT_SAMPLE_ROWS = 20_000
_MAX_KNOTS = 24


@serializable("one_hot")
@dataclass
class OneHotMap:
    """One-hot categories, and a piecewise-linear basis for numbers: each is interpolated between its two knots.

    Input column j maps to the columns `edges[j]` to `edges[j + 1]`. The first stands for a missing value, and `knots`
    holds the others' values.
    """

    encoder: Encoder
    edges: np.ndarray
    knots: np.ndarray

    def to_matrix(self, table: pa.Table) -> CsrMatrix:
        dense = self.encoder.to_matrix(table)
        matrix = CsrMatrix.allocate(len(dense), 2 * dense.size, len(self.knots))
        _expand(dense, self.edges, self.knots, matrix.indptr, matrix.indices, matrix.data)
        return matrix


def fit_one_hot(encoder: Encoder, shard: DataShard, max_columns: int) -> OneHotMap:
    """Fit the knots on a sample outside the holdout. Past `max_columns`, the rarest categories count as missing."""
    max_values = max(_MAX_KNOTS, max_columns // max(1, len(encoder.categories)))
    encoder = Encoder(encoder.columns, {name: values[:max_values] for name, values in encoder.categories.items()})
    sample_indices = np.flatnonzero(shard.allreduce_sample_mask(~shard.in_holdout, _KNOT_SAMPLE_ROWS))
    local_sample = encoder.to_matrix(shard.table.select(encoder.columns).take(sample_indices))
    sample = np.concatenate(shard.communicator.allgather(local_sample))
    knots = []
    for name, column in zip(encoder.columns, sample.T, strict=True):
        values = column[~np.isnan(column)]
        if name in encoder.categories:
            values = np.arange(len(encoder.categories[name]))
        elif len(values):
            values = np.unique(np.quantile(values, np.linspace(0, 1, _MAX_KNOTS), method="nearest"))
        knots.append(np.r_[np.nan, values])
    return OneHotMap(encoder, np.cumsum([0, *map(len, knots)]), np.concatenate(knots).astype(np.float32))


@kernel
def _expand(
    dense: np.ndarray, edges: np.ndarray, knots: np.ndarray, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray
) -> None:
    entry_count = 0
    for row in range(len(dense)):
        for column in range(dense.shape[1]):
            value = dense[row, column]
            low = edges[column] + 1
            high = edges[column + 1] - 1
            fraction = np.float32(0)
            if np.isnan(value) or low > high:
                low = edges[column]
            elif value >= knots[high]:
                low = high
            elif value > knots[low]:
                while high - low > 1:
                    middle = (low + high) // 2
                    if knots[middle] <= value:
                        low = middle
                    else:
                        high = middle
                fraction = (value - knots[low]) / (knots[high] - knots[low])
            indices[entry_count] = low
            data[entry_count] = 1 - fraction
            entry_count += 1
            if fraction > 0:
                indices[entry_count] = high
                data[entry_count] = fraction
                entry_count += 1
        indptr[row + 1] = entry_count
