"""Preconditioned Newton-CG for ridge, logistic and softmax regression, with one model in each of eight SIMD lanes.

Each lane minimises  sum(row weight * loss) + sum(penalty * weight**2) / 2.  Workers keep their rows and identical
copies of the weights, and allreduce one weight-sized vector per pass over the data.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from leaffold.core.linear.lane_math import add_scaled, apply_softmax_hessian, compute_dot, scale_and_add_product
from leaffold.core.linear.matrices import CsrMatrix, Matrix
from leaffold.core.linear.simd import LANES, allocate_aligned
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.target import Target

# Rows are processed in slices. A dense slice should stay in the CPU cache. Sparse blocks gain from long slices,
# since it is their weights that fill the cache.
_DENSE_SLICE_VALUES = 2**16
_SPARSE_SLICE_VALUES = 2**21
_MIN_SLICE_ROWS = 256
# The number of products in a slice that justifies one more thread.
_PRODUCTS_PER_THREAD = 500_000
_MAX_NEWTON_STEPS = 50
_MAX_CG_STEPS = 50
_MAX_BACKTRACKING_STEPS = 20
# The factor by which CG reduces the residual before the next Newton step.
_CG_TOLERANCE = 0.2
# The weight of the data's Hessian diagonal in the preconditioner.
_DIAGONAL_WEIGHT = 0.3
# Negligible, yet enough to keep the intercept of a class without rows finite.
INTERCEPT_PENALTY = 1e-2
_ONES = np.ones(LANES, np.float32)
_ALL_LANES = np.ones(LANES, bool)


class Solver:
    """A warm-started solver: each `solve` begins at the weights of the last. Construction and `solve` are collective.

    Attributes:
        weights: [columns, outputs, lanes]. The intercept is the last column.
        margins: [rows, outputs, lanes].
        edges: Block i holds the columns `edges[i]` to `edges[i + 1]`. The intercept is the last block.
        passes: The number of passes over the data so far.
    """

    def __init__(
        self,
        blocks: Sequence[Matrix],
        y: np.ndarray,
        row_weights: np.ndarray,
        target: Target,
        communicator: Communicator,
    ):
        """`row_weights` is [rows, lanes]. A zero excludes the row from that lane's model."""
        row_count = len(y)
        intercept = CsrMatrix(
            np.arange(row_count + 1), np.zeros(row_count, np.uint32), np.ones(row_count, np.float32), width=1
        )
        self.blocks = [*blocks, intercept]
        self.edges = np.cumsum([0] + [block.width for block in self.blocks])
        self.y = y
        self.target = target
        self.communicator = communicator
        self.row_weights = np.ascontiguousarray(row_weights, np.float32)[:, None]
        is_sparse = all(isinstance(block, CsrMatrix) for block in blocks)
        slice_values = _SPARSE_SLICE_VALUES if is_sparse else _DENSE_SLICE_VALUES
        slice_rows = max(_MIN_SLICE_ROWS, slice_values // (target.output_count * LANES))
        self._slices = [slice(start, min(start + slice_rows, row_count)) for start in range(0, row_count, slice_rows)]
        # Threads split the rows for X @ w and the blocks for X.T @ r, so no sum's order depends on their number.
        # That would not hold for dense blocks, where BLAS decides the order.
        self._pool = Communicator(threads=self._count_threads() if is_sparse else 1)
        self.weights = allocate_aligned((self.edges[-1], target.output_count, LANES))
        self.weights[-1] = target.task.to_margins(self.allreduce_label_means()[None])[0].clip(-10, 10)
        self.margins = self._multiply(self.weights)
        self.passes = 0

    def restart(self, weights: np.ndarray) -> None:
        """Make `weights` the starting point of the next `solve`."""
        self.weights[:] = weights
        self.margins = self._multiply(self.weights)

    def solve(
        self,
        penalty: np.ndarray,
        tolerance: float,
        convergence_mask: np.ndarray = _ALL_LANES,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Iterate until the objective's relative decrease is below `tolerance`, or `should_stop` returns True.

        `penalty` is [columns, lanes]. All lanes run the same number of iterations. Only those in `convergence_mask`
        are tested for convergence, so a caller can keep holdout labels from affecting the iteration count.
        """
        penalty = np.vstack([penalty, np.full(LANES, INTERCEPT_PENALTY)]).astype(np.float32)
        penalty = np.repeat(penalty[:, None], self.target.output_count, axis=1)
        objective = self._allreduce_loss(self.margins) + compute_dot(self.weights, penalty * self.weights) / 2
        for _ in range(_MAX_NEWTON_STEPS):
            previous_objective = objective
            step = self._compute_newton_step(penalty, convergence_mask)
            objective = self._search_line(step, penalty, objective)
            is_improving = previous_objective - objective > tolerance * objective
            if not self.communicator.allreduce_any(is_improving[convergence_mask].any()) or should_stop():
                return

    def allreduce_label_means(self) -> np.ndarray:
        """Return the [outputs, lanes] weighted means of the expected scores."""
        row_weights = self.row_weights[:, 0].astype(np.float64)
        label_sums = self.target.to_expected_scores(self.y).T @ row_weights
        totals = self.communicator.allreduce_sum(np.vstack([label_sums, row_weights.sum(axis=0)]))
        return totals[:-1] / totals[-1].clip(1e-30)

    def allreduce_column_totals(
        self, get_values: Callable[[slice], np.ndarray], *, squared: bool = False, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return X.T @ values over all workers, with X's entries `squared` or not. `out` must hold zeros."""
        totals = allocate_aligned(self.weights.shape) if out is None else out
        largest_first = sorted(self._split_by_block(totals), key=lambda pair: -pair[0].nnz)

        def add_slice(rows: slice, values: np.ndarray) -> None:
            self._pool.map_in_threads(
                lambda pair: pair[0].add_gradient(rows, values, pair[1], squared=squared), largest_first
            )

        for rows in self._slices:
            add_slice(rows, get_values(rows))
        self.passes += 1
        return self.communicator.allreduce_sum(totals)

    def _count_threads(self) -> int:
        product_count = sum(block.nnz for block in self.blocks) * self.target.output_count
        products_per_slice = product_count // max(1, len(self._slices))
        return min(self.communicator.threads, 1 + products_per_slice // _PRODUCTS_PER_THREAD)

    def _compute_newton_step(self, penalty: np.ndarray, convergence_mask: np.ndarray) -> np.ndarray:
        """Solve Hessian @ step = -gradient approximately, by conjugate gradients with a Jacobi preconditioner."""
        target = self.target
        scores = target.task.to_scores(self.margins)
        residual = self.allreduce_column_totals(
            lambda rows: (target.to_expected_scores(self.y[rows])[..., None] - scores[rows]) * self.row_weights[rows]
        )
        residual -= penalty * self.weights
        curvatures = target.task.compute_curvatures(scores, self.row_weights)
        diagonal = self.allreduce_column_totals(lambda rows: curvatures[rows], squared=True)
        preconditioner = 1 / (penalty + np.float32(_DIAGONAL_WEIGHT) * diagonal)
        step, direction, buffer = (allocate_aligned(residual.shape) for _ in range(3))

        def apply_loss_hessian(rows: slice) -> np.ndarray:
            change = self._multiply_slice(rows, direction)
            if target.has_output_per_class:
                apply_softmax_hessian(change, scores[rows], self.row_weights[rows])
                return change
            return np.multiply(change, curvatures[rows], out=change)

        squared_norm = compute_dot(residual, np.multiply(preconditioner, residual, out=direction))
        converged_norm = squared_norm * _CG_TOLERANCE**2
        for _ in range(_MAX_CG_STEPS):
            buffer.fill(0)
            product = self.allreduce_column_totals(apply_loss_hessian, out=buffer)
            scale_and_add_product(product, _ONES, penalty, direction)
            step_length = _divide_lanes(squared_norm, compute_dot(direction, product))
            add_scaled(step, step_length, direction)
            add_scaled(residual, -step_length, product)
            previous_norm = squared_norm
            squared_norm = compute_dot(residual, np.multiply(preconditioner, residual, out=product))
            if not self.communicator.allreduce_any((squared_norm > converged_norm)[convergence_mask].any()):
                break
            scale_and_add_product(direction, _divide_lanes(squared_norm, previous_norm), preconditioner, residual)
        return step

    def _search_line(self, step: np.ndarray, penalty: np.ndarray, objective: np.ndarray) -> np.ndarray:
        """Halve `step` in each lane until it does not raise `objective`. Apply it, and return the new objective."""
        margin_change = self._multiply(step)
        penalized_step = penalty * step
        # The penalty term is quadratic in the step length.
        constant = compute_dot(self.weights, penalty * self.weights)
        slope = compute_dot(self.weights, penalized_step)
        curvature = compute_dot(step, penalized_step)
        length = _ONES.copy()
        for _ in range(_MAX_BACKTRACKING_STEPS):
            margins = self.margins.copy()
            add_scaled(margins, length, margin_change)
            new_objective = self._allreduce_loss(margins) + constant / 2 + length * slope + length**2 * curvature / 2
            is_worse = ~(new_objective <= objective * (1 + 1e-6) + 1e-12)
            if not self.communicator.allreduce_any(is_worse.any()):
                break
            length[is_worse] /= 2
        self.margins = margins
        add_scaled(self.weights, length, step)
        return new_objective

    def _allreduce_loss(self, margins: np.ndarray) -> np.ndarray:
        total = np.zeros(LANES)
        for rows in self._slices:
            losses = np.ascontiguousarray(self.target.task.compute_losses(margins[rows], self.y[rows]))
            total += compute_dot(losses[:, None], self.row_weights[rows])
        return self.communicator.allreduce_sum(total) * self.target.task.loss_scale

    def _multiply(self, weights: np.ndarray) -> np.ndarray:
        return self._multiply_slice(slice(0, len(self.y)), weights)

    def _multiply_slice(self, rows: slice, weights: np.ndarray) -> np.ndarray:
        """Return X[rows] @ weights."""
        margins = np.zeros((rows.stop - rows.start, *weights.shape[1:]), np.float32)

        def add_range(bounds: tuple[int, int]) -> None:
            start, stop = bounds
            for block, block_weights in self._split_by_block(weights):
                block.add_margins(slice(rows.start + start, rows.start + stop), block_weights, margins[start:stop])

        self._pool.map_in_threads(add_range, pairwise(np.linspace(0, len(margins), self._pool.threads + 1, dtype=int)))
        return margins

    def _split_by_block(self, vector: np.ndarray) -> Iterator[tuple[Matrix, np.ndarray]]:
        for block, (start, stop) in zip(self.blocks, pairwise(self.edges), strict=True):
            yield block, vector[start:stop]


def _divide_lanes(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the ratios, with zero in a lane that has converged exactly."""
    return np.divide(numerator, denominator, out=np.zeros(LANES), where=denominator > 1e-30).astype(np.float32)
