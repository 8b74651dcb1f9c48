"""The search for the regularisation with the lowest out-of-fold loss."""

from collections.abc import Sequence

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.linear.matrices import Matrix
from leaffold.core.linear.penalty import Penalties, RegularizationConfig, RegularizationStrength
from leaffold.core.linear.scaling import allreduce_segment_factors
from leaffold.core.linear.simd import LANES
from leaffold.core.linear.solver import Solver

_MIN_C = 1e-4
_MAX_C = 100
# A step with a lower relative gain is the last in its direction.
_MIN_GAIN = 0.003
# After a step with a higher relative gain, the optimum is still distant, so the next step is doubled.
_LARGE_GAIN = 0.1
_MAX_SEGMENT_STEPS = 8
# After a step with a lower relative gain, its segments are not changed again.
_MIN_SEGMENT_GAIN = 0.01
# Enough rows to estimate a segment's optimal scale.
_SEGMENT_SAMPLE_ROWS = 50_000


class RegularizationSearch:
    """Fits up to eight fold models, from index `first_model` on, to candidate strengths. All methods are collective.

    Attributes:
        best: The candidate with the lowest validation loss so far.
        weights: Its [columns, outputs, models] weights.
        margins: The caller's [rows, outputs] array, in which the rows of these models get their out-of-fold margins.
        trials: Each candidate with its validation loss.
    """

    best: RegularizationStrength
    weights: np.ndarray

    def __init__(
        self,
        blocks: Sequence[Matrix],
        shard: DataShard,
        config: RegularizationConfig,
        first_model: int,
        margins: np.ndarray,
    ):
        training_masks = shard.folds.training_masks[first_model : first_model + LANES]
        # Unused lanes repeat the last model, so that they converge no later than it does.
        self._model_by_lane = np.arange(LANES).clip(max=len(training_masks) - 1)
        lane_masks = training_masks[self._model_by_lane]
        row_weights = lane_masks.T[shard.split_index] * shard.weight[:, None]
        self.solver = Solver(blocks, shard.y, row_weights, shard.target, shard.communicator)
        self.margins = margins
        self.trials: list[tuple[RegularizationStrength, float]] = []
        self._penalties = Penalties(self.solver, config)
        self._shard = shard
        self._config = config
        self._model_count = len(training_masks)
        # The holdout's labels must not affect even the iteration count of the other models.
        trains_on_holdout = lane_masks[:, -1]
        self._convergence_mask = ~trains_on_holdout | trains_on_holdout.all()
        self._lane_by_row = shard.model_indices - first_model
        self._is_scored = (self._lane_by_row >= 0) & (self._lane_by_row < LANES)
        self._is_validation_row = self._is_scored & ~shard.in_holdout
        # Tied segments use C itself, and not its square root.
        tied_blocks = config.segments.keys() - set(config.sqrt_scaled_blocks)
        self._tied_segments = {name for block in tied_blocks for name in config.segments[block].names}

    def find_best(self) -> RegularizationStrength:
        """Run the search, and return `best`."""
        candidates = self._config.c_candidates
        if not self._shard.folds.has_validation:
            closest_to_one = min(candidates, key=lambda c: abs(np.log(c)), default=1.0)
            self.try_candidate(RegularizationStrength(closest_to_one))
        elif candidates:
            for c in sorted(candidates):
                self.try_candidate(RegularizationStrength(c))
        else:
            self._search_coordinates()
        return self.best

    def try_candidate(self, strength: RegularizationStrength) -> float:
        """Solve from the best weights so far, and return the relative decrease of the validation loss."""
        solver = self.solver
        if self.trials and self.trials[-1][0] != self.best:
            solver.restart(self.weights[..., self._model_by_lane])
        best_loss = min((loss for _, loss in self.trials), default=np.inf)

        def is_dominated() -> bool:
            # One Newton step gives most of the gain, so a candidate that is worse after it remains worse.
            _, current_loss = self._allreduce_validation()
            return self._shard.communicator.allreduce_any(current_loss > best_loss * (1 + _MIN_GAIN))

        solver.solve(self._penalties.compute(strength), self._config.tolerance, self._convergence_mask, is_dominated)
        margins, loss = self._allreduce_validation()
        if not self.trials or loss < best_loss:
            self.best = strength
            self.weights = solver.weights[..., : self._model_count].copy()
            self.margins[self._is_scored] = margins[self._is_scored]
        self.trials.append((strength, loss))
        return 1 - loss / best_loss if best_loss else 0

    def _search_coordinates(self) -> None:
        """Tune C, then each penalty group's multiplier, then those of the segments."""
        config = self._config
        start = RegularizationStrength(self._shard.target.task.default_c)
        self.try_candidate(start)
        self._search_direction(group=None, factor=3)
        if self.best == start:
            self._search_direction(group=None, factor=1 / 3)
        for group in config.penalty_groups:
            self._search_direction(group, factor=1 / 4)
        if sum(len(partition.names) for partition in config.segments.values()) > 1:
            self._tune_segments()
            if (config.sqrt_scaled_blocks and self.best.c < start.c) or self._has_reduced_tied_segment({}):
                self._relax_segments()

    def _search_direction(self, group: str | None, factor: float) -> None:
        """Multiply the multiplier of `group`, or C if it is None, by `factor` while the loss decreases."""
        gain = _MIN_GAIN
        while gain >= _MIN_GAIN:
            step_count = 2 if gain > _LARGE_GAIN else 1
            candidate = self.best.scale(group, factor**step_count)
            if not _MIN_C <= candidate.c * candidate.factors.get(group or "", 1) <= _MAX_C:
                return
            gain = self.try_candidate(candidate)

    def _tune_segments(self) -> None:
        """Change the multipliers of all mis-scaled segments in one solve. If that fails, change one at a time."""
        solver = self.solver
        is_sampled = self._shard.allreduce_sample_mask(self._is_validation_row, _SEGMENT_SAMPLE_ROWS)
        lanes = np.where(is_sampled, self._lane_by_row, -1)
        rejected: set[str] = set()
        batch_size = None
        for _ in range(_MAX_SEGMENT_STEPS):
            block_weights = np.split(self.weights, solver.edges[1:-1])
            factors = allreduce_segment_factors(
                solver.blocks, block_weights, self._config.segments, self._shard, lanes, self.margins
            )
            # The tuned C already suits the tied segments, unless one of them is noise and lowered it.
            excluded = rejected if self._has_reduced_tied_segment(factors) else rejected | self._tied_segments
            names = sorted(sorted(factors.keys() - excluded), key=factors.__getitem__)[:batch_size]
            if not names:
                return
            gain = self.try_candidate(self.best.scale_segments({name: factors[name] for name in names}))
            if gain <= 0 and len(names) > 1:
                batch_size = 1
            elif gain < _MIN_SEGMENT_GAIN:
                rejected.update(names)

    def _relax_segments(self) -> None:
        """Double the unreduced multipliers of the tabular segments while the loss decreases: noise has lowered C."""
        names = {name for partition in self._config.segments.values() for name in partition.names}
        if self._config.sqrt_scaled_blocks:
            names -= self._tied_segments
        factors = {name: 2.0 for name in sorted(names) if self.best.segment_factors.get(name, 1) >= 1}
        if not factors:
            return
        for _ in range(_MAX_SEGMENT_STEPS):
            if self.try_candidate(self.best.scale_segments(factors)) < _MIN_GAIN:
                return

    def _has_reduced_tied_segment(self, proposed: dict[str, float]) -> bool:
        """Return whether a tied segment has a current or a `proposed` multiplier below 1."""
        factors = self.best.segment_factors
        return any(min(proposed.get(name, 1), factors.get(name, 1)) < 1 for name in self._tied_segments)

    def _allreduce_validation(self) -> tuple[np.ndarray, float]:
        """Return the solver's out-of-fold margins, and their mean loss."""
        shard = self._shard
        lanes = (self._lane_by_row % LANES)[:, None, None]
        margins = np.take_along_axis(self.solver.margins, lanes, axis=2)[..., 0]
        losses = shard.target.task.compute_losses(margins, shard.y)
        return margins, float(shard.allreduce_mean(losses, self._is_validation_row))
