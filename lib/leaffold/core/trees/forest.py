"""A tree ensemble from any library, which predicts leaf ids and margins."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from leaffold.config.leaves import MAX_LEAVES
from leaffold.core.serialization import serializable
from leaffold.core.trees.nodes import TreeNodes, to_offsets
from leaffold.core.trees.traversal import TraversalLayout, build_layout, traverse_trees
from leaffold.errors import LeaffoldError


@serializable(
    "forest",
    stored_names={
        "tree_offsets": "tree_starts",
        "missing_goes_right": "missing_is_high",
        "category_offsets": "member_starts",
        "split_categories": "members",
    },
)
@dataclass(eq=False)
class Forest(TreeNodes):
    """Prediction on the arrays that `TreeNodes` describes. `x` is [rows, features], with categories as codes."""

    @classmethod
    def from_trees(
        cls,
        tree_sizes: np.ndarray,
        children: np.ndarray,
        feature: np.ndarray,
        threshold: np.ndarray,
        missing_goes_right: np.ndarray,
        values: np.ndarray,
        base_score: np.ndarray,
        tree_outputs: np.ndarray | None = None,
        zero_is_missing: np.ndarray | None = None,
        is_categorical: np.ndarray | None = None,
        category_counts: np.ndarray | None = None,
        split_categories: np.ndarray | None = None,
    ) -> Self:
        """Build a validated forest from per-node arrays.

        `tree_sizes` is the node count of each tree. `children` are relative to their tree's root, and negative at a
        leaf. `category_counts` is the number of `split_categories` that belong to each node.
        """
        tree_offsets = to_offsets(tree_sizes)
        all_false = np.zeros(len(feature), bool)
        is_split = children[:, 0] >= 0
        children = children + np.repeat(tree_offsets[:-1], tree_sizes)[:, None]
        is_categorical = all_false if is_categorical is None else is_categorical & is_split
        forest = cls(
            tree_offsets=tree_offsets,
            tree_outputs=np.asarray(np.zeros(len(tree_sizes)) if tree_outputs is None else tree_outputs, np.int32),
            children=np.where(is_split[:, None], children, np.arange(len(feature))[:, None]).astype(np.int32),
            feature=np.where(is_split, feature, 0).astype(np.int32),
            threshold=np.where(is_split & ~is_categorical, threshold, 0).astype(np.float64),
            missing_goes_right=missing_goes_right.astype(bool),
            zero_is_missing=all_false if zero_is_missing is None else zero_is_missing,
            is_categorical=is_categorical,
            category_offsets=to_offsets(all_false if category_counts is None else category_counts),
            split_categories=np.asarray([] if split_categories is None else split_categories, np.int32),
            values=np.where(is_split[:, None], 0, values).astype(np.float32),
            base_score=np.array(base_score, np.float64),
        )
        forest.validate_structure()
        return forest

    @classmethod
    def create_single_leaf(cls) -> Self:
        """Return one tree without a split, for training data in which nothing varies."""
        zeros = np.zeros(1)
        return cls.from_trees(
            tree_sizes=np.array([1]),
            children=np.array([[-1, -1]]),
            feature=zeros,
            threshold=zeros,
            missing_goes_right=zeros,
            values=zeros[:, None],
            base_score=zeros,
        )

    def predict_leaves(self, x: np.ndarray) -> np.ndarray:
        """Return int16 [rows, trees]. A tree's ids run from 0 to its leaf count minus 1."""
        if self._max_leaf_count > MAX_LEAVES:
            raise LeaffoldError(f"A tree has {self._max_leaf_count:,} leaves, and leaf ids allow {MAX_LEAVES:,}.")
        leaves = np.empty((len(x), len(self.tree_outputs)), np.int16)
        no_margins = np.empty((0, 0))
        traverse_trees(self._prepare_input(x), *self._layout, self.values, leaves, no_margins)
        return leaves

    def predict_margins(self, x: np.ndarray) -> np.ndarray:
        """Return float32 [rows, outputs]: the base score plus the values of the row's leaves."""
        margins = np.zeros((len(x), len(self.base_score)))
        no_leaves = np.empty((0, 0), np.int16)
        traverse_trees(self._prepare_input(x), *self._layout, self.values, no_leaves, margins)
        return (margins + self.base_score).astype(np.float32)

    @cached_property
    def _max_leaf_count(self) -> int:
        return int(self.leaf_counts.max(initial=0))

    @cached_property
    def _feature_count(self) -> int:
        return int(self.feature[~self.is_leaf].max(initial=-1)) + 1

    @cached_property
    def _layout(self) -> TraversalLayout:
        self.validate_structure()
        return build_layout(self)

    def _prepare_input(self, x: np.ndarray) -> np.ndarray:
        if x.ndim != 2 or x.shape[1] < self._feature_count:
            raise LeaffoldError(
                f"These trees read {self._feature_count} columns, and were given an array of shape {x.shape}."
            )
        # C order and writeable, because Numba compiles again for each array type.
        return np.require(x, np.float64 if x.dtype == np.float64 else np.float32, ["C", "W"])
