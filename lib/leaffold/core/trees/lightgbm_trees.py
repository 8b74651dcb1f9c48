"""LightGBM: fitting a block, and parsing its text models."""

import json
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.config.leaves import EnsembleSpec
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import ExternalModel, TrainingProblem
from leaffold.core.trees.nodes import to_offsets
from leaffold.core.trees.traversal import ZERO_THRESHOLD

if TYPE_CHECKING:
    import lightgbm

# The two lowest bits of a split's `decision_type`.
_CATEGORICAL_BIT = 1
_DEFAULT_LEFT_BIT = 2
# Missing types, which the next two bits hold.
_NAN_IS_ZERO = 0
_ZERO_IS_MISSING = 1

# The `key=value` lines of the file's header, or of one tree.
type _Section = dict[str, str]


def check_installed() -> None:
    """LightGBM is a required dependency."""


def fit_forest(spec: EnsembleSpec, problem: TrainingProblem) -> Forest:
    import lightgbm

    params: dict[str, Any] = {
        "objective": problem.select_objective(regression="regression", binary="binary", multiclass="multiclass"),
        "num_class": problem.class_count if problem.is_multiclass else 1,
        "num_leaves": spec.leaves or (2**spec.depth if spec.depth else 63),
        "max_depth": spec.depth or -1,
        "learning_rate": spec.learning_rate,
        "seed": spec.seed,
        "num_threads": problem.threads,
        "deterministic": True,
        # Otherwise a timing test picks the layout.
        "force_col_wise": not spec.params.get("force_row_wise"),
        "verbosity": -1,
    }
    if spec.subsample < 1:
        params |= {"bagging_fraction": spec.subsample, "bagging_freq": 1}
    train = problem.train
    validation = problem.validation
    categorical_indices = np.flatnonzero(problem.is_categorical).tolist()
    dataset = lightgbm.Dataset(train.x, train.y, weight=train.weight, categorical_feature=categorical_indices)
    booster = lightgbm.train(
        params | spec.params,
        dataset,
        problem.count_rounds(spec.trees),
        valid_sets=[dataset.create_valid(validation.x, validation.y, weight=validation.weight)] if validation else None,
        callbacks=[lightgbm.early_stopping(spec.early_stopping or 0, verbose=False)] if validation else None,
        # Avoids serializing the model and parsing it again.
        keep_training_booster=True,
    )
    return parse_booster(booster)


def parse_booster(booster: "lightgbm.Booster") -> Forest:
    """Return the trees up to the best iteration, as `Booster.predict` uses them."""
    header, trees = _parse_sections(booster.model_to_string())
    return _build_forest(header, trees)


def matches_format(content: bytes) -> bool:
    return content.startswith(b"tree") and b"max_feature_idx=" in content


def parse_model_file(content: bytes) -> ExternalModel:
    text = content.decode().replace("\r\n", "\n")
    header, trees = _parse_sections(text)
    names = header["feature_names"].split(" ")
    has_default_names = names == [f"Column_{index}" for index in range(len(names))]
    lists_match = re.search(r"^pandas_categorical:(.*)$", text, re.MULTILINE)
    category_lists = (json.loads(lists_match[1]) or []) if lists_match else []
    # The lists belong to the frame's category columns, which the file does not name. Ordered ones train as numbers.
    indices_match = re.search(r"^\[categorical_feature: ([\d,]+)\]$", text, re.MULTILINE)
    categorical_indices = sorted(map(int, indices_match[1].split(","))) if indices_match else []
    is_mapped = len(categorical_indices) == len(category_lists)
    return ExternalModel(
        _build_forest(header, trees),
        feature_count=len(names),
        feature_names=[] if has_default_names else names,
        categories=dict(zip(categorical_indices, category_lists, strict=True)) if is_mapped else {},
        unmapped_categorical_count=0 if is_mapped else len(category_lists),
        use_float64=True,
    )


def _parse_sections(text: str) -> tuple[_Section, list[_Section]]:
    """Return the header and the trees."""
    body, end_marker, _ = text.partition("\nend of trees")
    if not end_marker:
        raise ValueError("the file ends early")
    header, *trees = (
        dict(line.partition("=")[::2] for line in section.split("\n")) for section in body.split("\nTree=")
    )
    return header, trees


def _build_forest(header: _Section, trees: list[_Section]) -> Forest:
    def concatenate_field(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.array(" ".join(tree[key] for tree in trees).split(), dtype)

    # A tree's splits come first and its leaves after them, so that leaf ids equal LightGBM's.
    split_counts = concatenate_field("num_leaves") - 1
    tree_sizes = 2 * split_counts + 1
    first_leaves = to_offsets(tree_sizes)[:-1] + split_counts
    is_split = np.arange(tree_sizes.sum()) < np.repeat(first_leaves, tree_sizes)

    def scatter_to_nodes(split_values: np.ndarray, leaf_value: int = 0) -> np.ndarray:
        node_values = np.full((len(is_split), *split_values.shape[1:]), leaf_value, split_values.dtype)
        node_values[is_split] = split_values
        return node_values

    # A negative child is the bitwise complement of a leaf id.
    children = np.column_stack([concatenate_field("left_child"), concatenate_field("right_child")])
    children = np.where(children < 0, np.repeat(split_counts, split_counts)[:, None] + ~children, children)
    decision_type = concatenate_field("decision_type")
    is_categorical = decision_type & _CATEGORICAL_BIT > 0
    defaults_right = decision_type & _DEFAULT_LEFT_BIT == 0
    missing_type = decision_type >> 2
    threshold = concatenate_field("threshold", np.float64)
    missing_goes_right = np.where(missing_type == _NAN_IS_ZERO, threshold < 0, defaults_right)

    # LightGBM sends a set's categories left, and everything else right, missing values included.
    children[is_categorical] = children[is_categorical, ::-1]
    split_trees = np.repeat(np.arange(len(trees)), split_counts)
    set_indices = threshold[is_categorical].astype(np.int64)
    category_sets = _parse_category_sets(trees, split_trees[is_categorical], set_indices)
    category_counts = np.zeros(len(is_categorical), np.int64)
    category_counts[is_categorical] = [len(codes) for codes in category_sets]

    # LightGBM reads -ZERO_THRESHOLD as zero, which is above that threshold.
    threshold = np.where(threshold == -ZERO_THRESHOLD, np.nextafter(-ZERO_THRESHOLD, -1), threshold)
    output_count = int(header["num_tree_per_iteration"])
    values = np.zeros((len(is_split), 1))
    values[~is_split, 0] = concatenate_field("leaf_value", np.float64)
    return Forest.from_trees(
        tree_sizes=tree_sizes,
        children=scatter_to_nodes(children, leaf_value=-1),
        feature=scatter_to_nodes(concatenate_field("split_feature")),
        threshold=scatter_to_nodes(threshold),
        missing_goes_right=scatter_to_nodes(missing_goes_right & ~is_categorical),
        values=values,
        base_score=np.zeros(output_count),
        tree_outputs=np.arange(len(trees)) % output_count,
        zero_is_missing=scatter_to_nodes((missing_type == _ZERO_IS_MISSING) & ~is_categorical),
        is_categorical=scatter_to_nodes(is_categorical),
        category_counts=scatter_to_nodes(category_counts),
        split_categories=np.concatenate([[], *category_sets]),
    )


def _parse_category_sets(trees: list[_Section], tree_indices: np.ndarray, set_indices: np.ndarray) -> list[np.ndarray]:
    """Return the codes of each pair of a tree and a set. A tree stores its sets as bitsets of 32-bit words."""
    bitsets_by_tree = {}
    for tree in np.unique(tree_indices):
        words = np.array(trees[tree]["cat_threshold"].split(), "<u4")
        bit_offsets = np.array(trees[tree]["cat_boundaries"].split(), np.int64) * 32
        bitsets_by_tree[tree] = np.split(np.unpackbits(words.view(np.uint8), bitorder="little"), bit_offsets[1:-1])
    return [bitsets_by_tree[tree][index].nonzero()[0] for tree, index in zip(tree_indices, set_indices, strict=True)]
