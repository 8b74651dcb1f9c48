"""The L2 penalty of each column, from a regularisation config and a candidate strength."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from leaffold.core.linear.scaling import Segments
from leaffold.core.linear.simd import LANES
from leaffold.core.linear.solver import Solver
from leaffold.core.metrics_schema import Regularization

# The fraction of a block's C that naive Bayes weighting distributes in proportion to each column's effect.
_NB_FRACTION = 0.5


@dataclass
class RegularizationConfig:
    """How to regularise a linear model over blocks of columns. C has scikit-learn's meaning.

    Attributes:
        c_candidates: The values of C to try. If empty, a search finds C.
        strengths: A fixed multiplier on C per block.
        nb_weighting: Per block, whether columns that correlate with the label are penalised less.
        tolerance: The solver's relative tolerance.
        penalty_groups: Maps a name to the indices of blocks whose C gets a separately tuned multiplier of at most 1.
        sqrt_scaled_blocks: The indices of blocks that use sqrt(C), since they have many rows per column.
        segments: Maps a sparse block's index to sets of its columns that each get a tuned multiplier on C.
    """

    c_candidates: Sequence[float] = ()
    strengths: Sequence[float] | None = None
    nb_weighting: Sequence[bool] | None = None
    tolerance: float = 1e-2
    penalty_groups: dict[str, list[int]] = field(default_factory=dict)
    sqrt_scaled_blocks: Sequence[int] = ()
    segments: dict[int, Segments] = field(default_factory=dict)


@dataclass(frozen=True)
class RegularizationStrength:
    """A candidate: C, and its multipliers by penalty group (`factors`) and by segment (`segment_factors`)."""

    c: float
    factors: dict[str, float] = field(default_factory=dict)
    segment_factors: dict[str, float] = field(default_factory=dict)

    def scale(self, group: str | None, factor: float) -> "RegularizationStrength":
        """Return a copy with the multiplier of `group`, or C if it is None, multiplied by `factor`."""
        if group is None:
            return replace(self, c=self.c * factor)
        return replace(self, factors=self.factors | {group: self.factors.get(group, 1) * factor})

    def scale_segments(self, factors: Mapping[str, float]) -> "RegularizationStrength":
        scaled = {name: self.segment_factors.get(name, 1) * factor for name, factor in factors.items()}
        return replace(self, segment_factors=self.segment_factors | scaled)

    def to_metrics(self) -> Regularization:
        values = {"C": self.c} | {f"{group}_factor": factor for group, factor in self.factors.items()}
        metrics = cast(Regularization, {name: float(f"{value:.4g}") for name, value in values.items()})
        if self.segment_factors:
            metrics["segment_factors"] = self.segment_factors
        return metrics


class Penalties:
    """Expands candidates to penalties on a solver's columns. Construction is collective."""

    def __init__(self, solver: Solver, config: RegularizationConfig):
        self._config = config
        self._edges = solver.edges
        self._widths = np.diff(solver.edges[:-1])
        block_count = len(self._widths)
        self._exponents = np.where(np.isin(np.arange(block_count), config.sqrt_scaled_blocks), 0.5, 1)
        self._strengths = np.array(config.strengths or np.ones(block_count), float)
        self._nb_weights = np.ones((1, LANES), np.float32)
        if config.nb_weighting and any(config.nb_weighting):
            self._nb_weights = _allreduce_nb_weights(solver, config.nb_weighting)

    def compute(self, strength: RegularizationStrength) -> np.ndarray:
        """Return the [columns, lanes] penalties."""
        c_by_block = self._strengths * strength.c**self._exponents
        for group, factor in strength.factors.items():
            c_by_block[self._config.penalty_groups[group]] *= factor
        c_by_column = np.repeat(c_by_block, self._widths).astype(np.float32)[:, None]
        for block, partition in self._config.segments.items():
            factors = np.array([strength.segment_factors.get(name, 1) for name in partition.names], np.float32)
            c_by_column[self._edges[block] : self._edges[block + 1], 0] *= factors[partition.indices]
        return 1 / (c_by_column * self._nb_weights)


def _allreduce_nb_weights(solver: Solver, nb_weighting: Sequence[bool]) -> np.ndarray:
    """Return [columns, lanes] multipliers on C, larger where a column's presence shifts the label's mean.

    Each lane reads only the labels of its training rows, so this leaks nothing.
    """
    target = solver.target
    row_weights = solver.row_weights
    means = solver.allreduce_label_means().astype(np.float32)
    shifts = solver.allreduce_column_totals(
        lambda rows: (target.to_expected_scores(solver.y[rows])[..., None] - means) * row_weights[rows]
    )
    masses = solver.allreduce_column_totals(lambda rows: np.repeat(row_weights[rows], target.output_count, axis=1))
    masses = masses[:, 0]
    effects = np.square(shifts).sum(axis=1) / np.square(masses + 1)
    nb_weights = np.ones((solver.edges[-2], LANES), np.float32)
    for block in np.flatnonzero(nb_weighting):
        columns = slice(*solver.edges[block : block + 2])
        total_mass = masses[columns].sum(axis=0, dtype=np.float64).clip(1e-30)
        mean_effect = (effects[columns] * masses[columns]).sum(axis=0, dtype=np.float64) / total_mass
        nb_weights[columns] = 1 - _NB_FRACTION + _NB_FRACTION * effects[columns] / mean_effect.clip(1e-30)
    return nb_weights
