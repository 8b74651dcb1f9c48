"""The solver's vector arithmetic, on C-ordered float32 arrays of shape [..., lanes]."""

import numpy as np

from leaffold.core.linear.simd import LANES, add_product, load, multiply, splat, store
from leaffold.core.runtime.jit import kernel

_DOT_CHUNK_SIZE = 64


@kernel
def compute_dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return one dot product per lane. The float32 sums of short chunks are added in float64, for precision."""
    totals = np.zeros(LANES)
    chunk_totals = np.empty(LANES, np.float32)
    vector_count = left.size // LANES
    for start in range(0, vector_count, _DOT_CHUNK_SIZE):
        partial = splat(0)
        for index in range(start, min(start + _DOT_CHUNK_SIZE, vector_count)):
            partial = add_product(partial, load(left, index), load(right, index))
        store(chunk_totals, 0, partial)
        for lane in range(LANES):
            totals[lane] += chunk_totals[lane]
    return totals


@kernel
def add_scaled(vector: np.ndarray, scale: np.ndarray, other: np.ndarray) -> None:
    """vector += scale * other, with a `scale` per lane."""
    for index in range(vector.size // LANES):
        store(vector, index, add_product(load(vector, index), load(scale, 0), load(other, index)))


@kernel
def scale_and_add_product(vector: np.ndarray, scale: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """vector = scale * vector + left * right, with a `scale` per lane."""
    for index in range(vector.size // LANES):
        scaled = multiply(load(scale, 0), load(vector, index))
        store(vector, index, add_product(scaled, load(left, index), load(right, index)))


@kernel
def apply_softmax_hessian(change: np.ndarray, scores: np.ndarray, row_weights: np.ndarray) -> None:
    """change = row weight * scores * (change - sum(scores * change)), row by row."""
    output_count = change.shape[1]
    for row in range(len(change)):
        mean = splat(0)
        for index in range(row * output_count, (row + 1) * output_count):
            mean = add_product(mean, load(scores, index), load(change, index))
        for index in range(row * output_count, (row + 1) * output_count):
            centered = add_product(load(change, index), splat(-1), mean)
            store(change, index, multiply(multiply(load(row_weights, row), load(scores, index)), centered))
