"""A column of vectors as a block for linear models."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.shard import DataShard
from leaffold.core.linear.matrices import DenseMatrix
from leaffold.core.serialization import serializable

_SLICE_ROWS = 10_000


@serializable("vector_map", stored_names={"mean": "centre"})
@dataclass
class VectorScaler:
    """Centers vectors and scales them to a mean length of 1, as TF-IDF vectors have. A missing vector becomes 0."""

    column: str
    mean: np.ndarray
    scale: float

    def to_matrix(self, table: pa.Table) -> DenseMatrix:
        matrix = np.empty((table.num_rows, len(self.mean)), np.float32)
        for start in range(0, len(matrix), _SLICE_ROWS):
            vectors = values.to_vectors(table[self.column].slice(start, _SLICE_ROWS), self.column, len(self.mean))
            scaled = (vectors - self.mean) / self.scale
            scaled[~_is_present(vectors)] = 0
            matrix[start : start + _SLICE_ROWS] = scaled
        return DenseMatrix(matrix)


def fit_vector_scaler(shard: DataShard, column: str) -> VectorScaler:
    """Fit the scaler on the rows outside the holdout. Collective."""
    vectors = values.to_vectors(shard.table[column], column)
    width = max(shard.communicator.allgather(vectors.shape[1]))
    if vectors.shape[1] != width:
        vectors = values.to_vectors(shard.table[column], column, width)
    mask = _is_present(vectors) & ~shard.in_holdout
    # Rounding to float32 keeps the last bits of a sum, which depend on row order, out of the model.
    mean = shard.allreduce_mean(vectors, mask).astype(np.float32)
    squared_lengths = np.square(vectors - mean, dtype=np.float64).sum(axis=1)
    scale = np.float32(np.sqrt(shard.allreduce_mean(squared_lengths, mask)))
    return VectorScaler(column, mean, float(scale) or 1.0)


def _is_present(vectors: np.ndarray) -> np.ndarray:
    return np.count_nonzero(vectors, axis=1) > 0
