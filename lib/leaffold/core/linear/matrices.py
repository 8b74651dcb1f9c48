"""Blocks of columns that a linear model can learn from.

While training, weights are [columns, outputs, lanes] and margins [rows, outputs, lanes]. Once saved, weights are
[models, columns, outputs].
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.linear.simd import add_product, load, prefetch, splat, store
from leaffold.core.runtime import spill
from leaffold.core.runtime.jit import kernel

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# How many entries ahead a weight is prefetched, to hide memory latency.
_PREFETCH_DISTANCE = np.uint64(128)


@dataclass
class CsrMatrix:
    """A compressed sparse row matrix. `indices` and `data` may have unused capacity at the end."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    width: int

    @classmethod
    def allocate(cls, row_count: int, capacity: int, width: int) -> "CsrMatrix":
        """Return an empty matrix with space for `capacity` entries, which may be spilled to disk."""
        indices = spill.allocate(capacity, np.uint32)
        data = spill.allocate(capacity, np.float32)
        return cls(np.zeros(row_count + 1, np.int64), indices, data, width)

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1])

    def to_scipy(self) -> "csr_matrix":
        from scipy.sparse import csr_matrix

        end = self.nnz
        return csr_matrix(
            (self.data[:end], self.indices[:end], self.indptr), (len(self.indptr) - 1, self.width), copy=True
        )

    def add_margins(self, rows: slice, weights: np.ndarray, margins: np.ndarray) -> None:
        """margins += X[rows] @ weights"""
        _gather(self.indptr[rows.start : rows.stop + 1], self.indices, self.data, weights, margins)

    def add_gradient(self, rows: slice, errors: np.ndarray, gradient: np.ndarray, *, squared: bool = False) -> None:
        """gradient += X[rows].T @ errors, with each entry of X squared if `squared` is True."""
        _scatter(self.indptr[rows.start : rows.stop + 1], self.indices, self.data, squared, errors, gradient)

    def add_scores(self, weights: np.ndarray, model_indices: np.ndarray, margins: np.ndarray) -> None:
        """Add each row's margins under the model at its index, unless that is negative."""
        _score(self.indptr, self.indices, self.data, weights, model_indices, margins)


@dataclass
class DenseMatrix:
    """Float32 [rows, width], with the same methods as `CsrMatrix`."""

    data: np.ndarray

    @property
    def width(self) -> int:
        return self.data.shape[1]

    @property
    def nnz(self) -> int:
        return self.data.size

    def add_margins(self, rows: slice, weights: np.ndarray, margins: np.ndarray) -> None:
        margins += np.tensordot(self.data[rows], weights, 1)

    def add_gradient(self, rows: slice, errors: np.ndarray, gradient: np.ndarray, *, squared: bool = False) -> None:
        gradient += np.tensordot(np.square(self.data[rows].T) if squared else self.data[rows].T, errors, 1)

    def add_scores(self, weights: np.ndarray, model_indices: np.ndarray, margins: np.ndarray) -> None:
        for index in np.unique(model_indices[model_indices >= 0]):
            mask = model_indices == index
            margins[mask] += self.data[mask].astype(np.float64) @ weights[index]


Matrix = CsrMatrix | DenseMatrix


@kernel
def _gather(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    output_count = weights.shape[1]
    for row in range(len(indptr) - 1):
        distance = min(_PREFETCH_DISTANCE, np.uint64(indptr[-1] - indptr[row + 1]))
        for output in range(output_count):
            # Two accumulators alternate, so that an addition does not depend on the previous one.
            total = load(out, row * output_count + output)
            other = splat(0)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch(weights, indices[entry + distance] * output_count + output)
                weight = load(weights, indices[entry] * output_count + output)
                total, other = other, add_product(total, splat(data[entry]), weight)
            store(out, row * output_count + output, add_product(total, splat(1), other))


@kernel
def _scatter(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, squared: bool, errors: np.ndarray, out: np.ndarray
) -> None:
    output_count = out.shape[1]
    for row in range(len(indptr) - 1):
        distance = min(_PREFETCH_DISTANCE, np.uint64(indptr[-1] - indptr[row + 1]))
        for output in range(output_count):
            error = load(errors, row * output_count + output)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch(out, indices[entry + distance] * output_count + output)
                index = indices[entry] * output_count + output
                value = data[entry]
                store(out, index, add_product(load(out, index), splat(value * value if squared else value), error))


@kernel
def _score(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    weights: np.ndarray,
    model_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        if model_indices[row] >= 0:
            model_weights = weights[model_indices[row]]
            for output in range(model_weights.shape[1]):
                total = 0.0
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    total += data[entry] * model_weights[indices[entry], output]
                out[row, output] += total
