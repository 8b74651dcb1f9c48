"""The feature table in the form that the linear and neural heads take."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec
from leaffold.core.heads.base import HeadFeatures
from leaffold.core.heads.stacking import fit_mixture_weights
from leaffold.core.leaves.leaf_set import LeafSet, create_empty_leaf_set
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.linear.tabular import OneHotMap, fit_one_hot
from leaffold.core.runtime.jit import kernel
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

_MAX_SAMPLE_CELLS = 2_000_000
_MAX_SAMPLE_ROWS = 20_000
_QUANTILE_COUNT = 65
_MAX_PRIOR_MARGIN = 10
# One-hot columns times outputs. Past this limit, the rarest categories count as missing.
_MAX_ONE_HOT_WEIGHTS = 2**16
_EMPTY_ONE_HOT = OneHotMap(Encoder([], {}), np.zeros(1, np.int64), np.zeros(0, np.float32))


@dataclass
class HeadInputs:
    """`base_margin` is what the scores add to the prior, in a head's output units. `leaf_ids` is [rows, trees]."""

    base_margin: np.ndarray
    dense: np.ndarray
    one_hot: CsrMatrix
    leaf_ids: np.ndarray


@serializable("head_design", stored_names={"score_groups": "families", "mixture_weights": "shares"})
@dataclass
class HeadPreprocessor:
    """Converts a feature table to `HeadInputs`.

    Attributes:
        numbers: The dense columns. Each is interpolated linearly from its `knots` to its `levels`; missing gives zero.
        probabilities: The indices in `numbers` of the columns that are converted to margins before that.
        score_groups: For each model that predicts the label, its score columns.
        mixture_weights: The weights in the base margin of `prior`, and then of each of `score_groups`.
        prior: The margins of the label's mean.
        scale: The standard deviation of a numeric label, or else 1.
    """

    target: Target
    leaves: LeafSet
    one_hot: OneHotMap
    numbers: list[str]
    probabilities: list[int]
    knots: list[np.ndarray]
    levels: list[np.ndarray]
    score_groups: list[list[str]]
    mixture_weights: np.ndarray
    prior: np.ndarray
    scale: float

    def transform(self, table: pa.Table, seen_mask: np.ndarray | None = None) -> HeadInputs:
        """`seen_mask` marks the leaf training set, whose leaf ids the leaf mode may withhold."""
        dense = Encoder(self.numbers, {}).to_matrix(table)
        dense[:, self.probabilities] = self.target.task.to_margins(dense[:, self.probabilities])
        for index, (knots, levels) in enumerate(zip(self.knots, self.levels, strict=True)):
            dense[:, index] = np.interp(dense[:, index], knots, levels)
        mixed_margins = _stack_score_margins(table, self.score_groups, self.prior, self.target) @ self.mixture_weights
        return HeadInputs(
            base_margin=(mixed_margins - self.prior) / self.scale,
            dense=np.nan_to_num(dense),
            one_hot=self.one_hot.to_matrix(table),
            leaf_ids=self.leaves.predict_leaf_matrix(table, seen_mask),
        )

    def to_margins(self, output: np.ndarray) -> np.ndarray:
        """Convert a head's output, whose scale is about one for any label, to margins."""
        return self.prior + self.scale * output


def fit_preprocessor(shard: DataShard, features: HeadFeatures, *, use_base_margin: bool) -> HeadPreprocessor:
    """Without `use_base_margin`, `HeadInputs.base_margin` is zero. This is a collective call."""
    target = shard.target
    encoder = features.encoder
    cross_fitted = [spec.name for spec in features.features if spec.cross_fitted]
    numbers = [name for name in encoder.columns if name not in encoder.categories]

    sample = _allgather_sample(shard, numbers)
    is_probability = np.isin(numbers, cross_fitted) & ~((sample < 0) | (sample > 1)).any(axis=0)
    sample[:, is_probability] = target.task.to_margins(sample[:, is_probability])
    scalings = [
        _fit_scaling(column, by_rank=name not in cross_fitted) for name, column in zip(numbers, sample.T, strict=True)
    ]
    prior, scale = _allreduce_prior_and_scale(shard)

    one_hot = _EMPTY_ONE_HOT
    one_hot_encoder = encoder.select_columns([name for name in encoder.columns if name not in cross_fitted])
    if one_hot_encoder.columns:
        one_hot = fit_one_hot(one_hot_encoder, shard, _MAX_ONE_HOT_WEIGHTS // target.output_count)

    score_groups = _group_score_columns(features.features, target) if use_base_margin else []
    score_margins = _stack_score_margins(shard.table, score_groups, prior, target)
    return HeadPreprocessor(
        target=target,
        leaves=features.leaves or create_empty_leaf_set(),
        one_hot=one_hot,
        numbers=numbers,
        probabilities=np.flatnonzero(is_probability).tolist(),
        knots=[knots for knots, _ in scalings],
        levels=[levels for _, levels in scalings],
        score_groups=score_groups,
        mixture_weights=fit_mixture_weights(shard, score_margins, ~shard.in_holdout),
        prior=prior,
        scale=scale,
    )


def _allgather_sample(shard: DataShard, columns: list[str]) -> np.ndarray:
    row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // max(1, len(columns)))
    indices = np.flatnonzero(shard.allreduce_sample_mask(~shard.in_holdout, row_count))
    local_sample = Encoder(columns, {}).to_matrix(shard.table.take(indices))
    return np.concatenate(shard.communicator.allgather(local_sample))


def _allreduce_prior_and_scale(shard: DataShard) -> tuple[np.ndarray, float]:
    target = shard.target
    if not target.task.is_classification:
        mean, standard_deviation = shard.allreduce_label_scale()
        return np.array([mean]), standard_deviation or 1.0
    class_frequencies = shard.allreduce_mean(target.to_expected_scores(shard.y), ~shard.in_holdout)
    prior = target.task.to_margins(class_frequencies[None])[0]
    return prior.clip(-_MAX_PRIOR_MARGIN, _MAX_PRIOR_MARGIN), 1.0


def _group_score_columns(specs: list[FeatureSpec], target: Target) -> list[list[str]]:
    """Return the columns of each model that predicts the label: a text column's, the joint one, a language model."""
    names_by_model: dict[tuple[str | None, ...], list[str]] = {}
    for spec in specs:
        if spec.kind == "score":
            # The family alone is ambiguous: a text column may be named "joint".
            names_by_model.setdefault((spec.family, spec.group, *spec.sources), []).append(spec.name)
    return [names for names in names_by_model.values() if len(names) == target.output_count]


def _stack_score_margins(
    table: pa.Table, score_groups: list[list[str]], prior: np.ndarray, target: Target
) -> np.ndarray:
    """Return [rows, outputs, sources] margins: the prior, which also replaces a missing score, and then each group."""
    group_margins = [target.task.to_margins(Encoder(names, {}).to_matrix(table)) for names in score_groups]
    margins = np.stack([np.tile(prior, (table.num_rows, 1)), *group_margins], axis=2)
    return np.where(np.isnan(margins), prior[:, None], margins)


def _fit_scaling(column: np.ndarray, *, by_rank: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and levels that standardize the values of `column`, or with `by_rank` their ranks."""
    sorted_values = np.sort(column[~np.isnan(column)]).astype(np.float64)
    if not len(sorted_values) or sorted_values[0] == sorted_values[-1]:
        return np.zeros(1), np.zeros(1)
    if by_rank:
        knots = np.unique(np.quantile(sorted_values, np.linspace(0, 1, _QUANTILE_COUNT), method="nearest"))
        levels = (np.searchsorted(sorted_values, knots, "left") + np.searchsorted(sorted_values, knots, "right")) / 2
    else:
        knots = levels = sorted_values[[0, -1]]
    mapped = np.interp(sorted_values, knots, levels)
    return knots, (levels - mapped.mean()) / mapped.std()


def encode_leaves_one_hot(leaf_ids: np.ndarray, leaf_offsets: np.ndarray, width: int, value: float) -> CsrMatrix:
    """`leaf_offsets` holds the column of each tree's leaf 0. Every entry is `value`; a withheld id gives no entry."""
    matrix = CsrMatrix.allocate(len(leaf_ids), leaf_ids.size, width)
    _fill_csr_indices(np.ascontiguousarray(leaf_ids), np.ascontiguousarray(leaf_offsets), matrix.indptr, matrix.indices)
    matrix.data.fill(value)
    return matrix


@kernel
def _fill_csr_indices(leaf_ids: np.ndarray, leaf_offsets: np.ndarray, indptr: np.ndarray, indices: np.ndarray) -> None:
    entry_count = 0
    for row in range(len(leaf_ids)):
        for tree in range(leaf_ids.shape[1]):
            if leaf_ids[row, tree] >= 0:
                indices[entry_count] = leaf_offsets[tree] + leaf_ids[row, tree]
                entry_count += 1
        indptr[row + 1] = entry_count
