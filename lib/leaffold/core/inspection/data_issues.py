"""Detection of data that makes holdout metrics optimistic: target leakage, grouped rows, and drift over time."""

import re

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing, values
from leaffold.core.data.roles import is_entity_name
from leaffold.core.data.shard import DataShard
from leaffold.core.tasks.target import Target

_SAMPLE_CELLS = 500_000
_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_ROWS = 20_000
_SPLIT_SEED = 1 << 34
_MAX_BINS = 64
_MIN_CLASS_ROWS = 10
# Thresholds on the correlation between two rows' labels. A column that is not named like an id needs the higher one.
_MIN_CORRELATION = 0.05
_MIN_UNNAMED_CORRELATION = 0.5
_MIN_STANDARD_ERRORS = 4.5
_MIN_GROUPS = 20
_MAX_UNNAMED_GROUP_SIZE = 30
_MIN_TIME_STEPS = 20
_TIME_NAME = re.compile(r"(?i)time|date|created|updated|posted|(^|[\W_])(ts|at|epoch)$")
_BIRTH_NAME = re.compile(r"(?i)birth|born|(^|[\W_])dob($|[\W_])")


def detect_data_issues(
    shard: DataShard, input_table: pa.Table, roles: dict[str, str], *, random_folds: bool
) -> list[str]:
    """Return warnings, from a sample of this worker's rows.

    `input_table` holds the rows of `shard` in their input order. Groups and time are checked only if `random_folds`.
    """
    names = [name for name, role in roles.items() if role in ("numeric", "date", "categorical", "id")]
    sample_size = int(np.clip(_SAMPLE_CELLS // max(1, len(names)), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    # Rows are in hash order, so the first ones are a random sample. Duplicates share a fold, and count once.
    indices = np.unique(shard.row_key[:sample_size], return_index=True)[1]
    indices = indices[shard.weight[indices] > 0]
    if len(indices) < 3 * _MIN_CLASS_ROWS:
        return []
    target = shard.target
    table = shard.table.select(names).slice(0, sample_size).take(indices)
    y = shard.y[indices] if target.task.is_classification else _compute_ranks(shard.y[indices])
    in_first_half = hashing.to_uniform(shard.group_hash[indices], _SPLIT_SEED) < 0.5
    sampled_fraction = len(indices) / (len(shard) * shard.communicator.size)
    leakage_scores = {}
    group_warnings = []
    time_warnings = []
    for name in names:
        role = roles[name]
        is_ordered = role in ("numeric", "date")
        if not is_ordered and pa.types.is_nested(table[name].type):
            continue
        numbers = values.to_float64(table[name], name) if is_ordered else np.empty(0)
        codes = _to_bins(numbers) if is_ordered else _to_codes(table[name])
        if random_folds and not is_ordered and _is_grouped(name, codes, y, target, sampled_fraction):
            group_warnings.append(_format_group_warning(name))
        elif role != "id" and (score := _score_target_leakage(codes, y, in_first_half, target)):
            leakage_scores[name] = score
        elif random_folds and is_ordered and _is_time_column(name, role, numbers):
            if _is_sorted(values.to_float64(input_table[name].slice(0, sample_size), name)):
                time_warnings.append(_format_time_warning("The rows are in order of", name))
            elif _has_label_drift(numbers, y, target):
                time_warnings.append(_format_time_warning("The label drifts with", name))
    leaking_names = sorted(leakage_scores, key=leakage_scores.__getitem__, reverse=True)
    leakage_warnings = [_format_leakage_warning(name, leakage_scores[name], target) for name in leaking_names]
    return [*leakage_warnings[:5], *group_warnings[:2], *time_warnings[:1]]


def _format_leakage_warning(name: str, score: float, target: Target) -> str:
    metric_name, _ = _get_leakage_criterion(target)
    return (
        f"{name!r} alone predicts {target.column!r} with {metric_name} {score:.2f}, so it may leak the label. If it "
        "is not known at prediction time, list it under ignore."
    )


def _format_group_warning(name: str) -> str:
    return (
        f"The rows look grouped: those that share {name!r} have similar labels, and the folds split them. If the "
        f"model will meet new values of it, the metrics are optimistic: set group to {name!r}."
    )


def _format_time_warning(finding: str, name: str) -> str:
    return (
        f"{finding} {name!r}, and the folds ignore time. If the model will score later rows, the metrics may be "
        f"optimistic: set time to {name!r}."
    )


def _compute_ranks(numbers: np.ndarray) -> np.ndarray:
    """Return mid-ranks, scaled to (0, 1)."""
    _, indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[indices] / len(numbers)


def _to_bins(numbers: np.ndarray) -> np.ndarray:
    """Return a bin per value if there are few, and otherwise quantile bins. Bin 0 is for missing values."""
    sorted_numbers = np.sort(numbers[~np.isnan(numbers)])
    edges = np.unique(sorted_numbers)
    bin_count = min(_MAX_BINS, len(numbers) // 15)
    if len(edges) > max(bin_count, 12):
        edges = np.unique(sorted_numbers[np.arange(bin_count) * len(sorted_numbers) // bin_count])
    return np.where(np.isnan(numbers), 0, edges.searchsorted(numbers, side="right"))


def _to_codes(column: values.Column) -> np.ndarray:
    """Return a code per distinct value. Code 0 is for missing values."""
    column = values.to_contiguous_array(column)
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.intp)
    return column.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.intp) + 1


def _get_leakage_criterion(target: Target) -> tuple[str, float]:
    """Return the name of the metric of `_score_split`, and the value from which a single column counts as a leak."""
    if not target.task.is_classification:
        return "R² on ranks", 0.95
    return ("accuracy", 0.9) if target.has_output_per_class else ("AUC", 0.95)


def _score_target_leakage(codes: np.ndarray, y: np.ndarray, in_first_half: np.ndarray, target: Target) -> float | None:
    """Return the two-fold score of predicting `y` from `codes`, or None if it is below the leakage threshold."""
    scores = []
    for is_training in (in_first_half, ~in_first_half):
        test_y = y[~is_training]
        if len(test_y) < 2 or len(test_y) == len(y) or (test_y == test_y[0]).all():
            return None
        scores.append(_score_split(codes, y, is_training, target))
    _, threshold = _get_leakage_criterion(target)
    if target.task.is_classification:
        minority_count = len(y) - np.bincount(y.astype(np.intp)).max()
        if minority_count < _MIN_CLASS_ROWS:
            return None
        if target.has_output_per_class:
            # The threshold applies to the rows that predicting the majority class gets wrong.
            threshold = 1 - (1 - threshold) * minority_count / len(y)
    score = float(np.mean(scores))
    return score if score >= threshold else None


def _score_split(codes: np.ndarray, y: np.ndarray, is_training: np.ndarray, target: Target) -> float:
    """Learn a prediction per code from the training rows, and return its score on the other rows."""
    code_count = codes.max() + 1
    training_codes = codes[is_training]
    training_y = y[is_training]
    test_codes = codes[~is_training]
    test_y = y[~is_training]
    if target.has_output_per_class:
        majority_classes = _find_majority_classes(training_codes, training_y.astype(np.intp), code_count)
        return (majority_classes[test_codes] == test_y).mean()
    sums = np.bincount(training_codes, training_y, code_count)
    counts = np.bincount(training_codes, minlength=code_count)
    predictions = np.where(counts > 0, sums / counts.clip(1), training_y.mean())[test_codes]
    if target.task.is_classification:
        ranks = _compute_ranks(predictions)
        return 0.5 + ranks[test_y == 1].mean() - ranks[test_y == 0].mean()
    return 1 - np.square(predictions - test_y).mean() / test_y.var()


def _find_majority_classes(codes: np.ndarray, classes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the most frequent class of each code. A code without rows gets the overall one."""
    class_count = classes.max() + 1
    pairs, counts = np.unique(codes * class_count + classes, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // class_count))]
    present_codes, first_indices = np.unique(pairs // class_count, return_index=True)
    majority_classes = np.full(code_count, np.bincount(classes).argmax())
    majority_classes[present_codes] = pairs[first_indices] % class_count
    return majority_classes


def _is_grouped(name: str, codes: np.ndarray, y: np.ndarray, target: Target, sampled_fraction: float) -> bool:
    group_sizes = np.bincount(codes)[1:]
    if (group_sizes > 1).sum() < _MIN_GROUPS:
        return False
    # The expected size of a random row's group in the whole table.
    typical_size = 1 + (group_sizes @ (group_sizes - 1)) / group_sizes.sum() / sampled_fraction
    if not is_entity_name(name) and typical_size > _MAX_UNNAMED_GROUP_SIZE:
        return False
    order = np.argsort(codes, kind="stable")
    sorted_codes = codes[order]
    sorted_y = y[order]
    in_same_group = (sorted_codes[1:] == sorted_codes[:-1]) & (sorted_codes[1:] > 0)
    threshold = _MIN_CORRELATION if is_entity_name(name) else _MIN_UNNAMED_CORRELATION
    return _are_correlated(sorted_y[1:][in_same_group], sorted_y[:-1][in_same_group], target, threshold)


def _is_time_column(name: str, role: str, numbers: np.ndarray) -> bool:
    """Return True for a date, or Unix time in any unit from seconds to nanoseconds. Folds need a time in every row."""
    if _BIRTH_NAME.search(name) or np.isnan(numbers).any():
        return False
    is_unix_time = any(numbers.min() > 6e8 * ticks and numbers.max() < 2.6e9 * ticks for ticks in (1, 1e3, 1e6, 1e9))
    return role == "date" or (is_unix_time and bool(_TIME_NAME.search(name)))


def _is_sorted(times: np.ndarray) -> bool:
    """Return True if at least 98% of the nonzero steps between neighbours have the same sign."""
    steps = np.diff(times)
    forward_count = (steps > 0).sum()
    backward_count = (steps < 0).sum()
    step_count = forward_count + backward_count
    return bool(step_count >= _MIN_TIME_STEPS and min(forward_count, backward_count) <= 0.02 * step_count)


def _has_label_drift(times: np.ndarray, y: np.ndarray, target: Target) -> bool:
    sorted_y = y[np.argsort(times, kind="stable")]
    return _are_correlated(sorted_y[1:], sorted_y[:-1], target, _MIN_CORRELATION)


def _are_correlated(first: np.ndarray, second: np.ndarray, target: Target, threshold: float) -> bool:
    """Return True if the pairs' correlation, or Cohen's kappa for classes, is significant and >= `threshold`."""
    if target.task.is_classification:
        class_frequencies = np.bincount(np.r_[first, second].astype(np.intp)) / (2 * len(first))
        chance_agreement = np.square(class_frequencies).sum()
        if len(first) * (1 - chance_agreement) < _MIN_CLASS_ROWS:
            return False
        correlation = ((first == second).mean() - chance_agreement) / (1 - chance_agreement)
    else:
        scale = first.std() * second.std()
        correlation = ((first - first.mean()) * (second - second.mean())).mean() / scale if scale else 0
    return bool(correlation >= max(threshold, _MIN_STANDARD_ERRORS / np.sqrt(len(first))))
