"""The node arrays of a tree ensemble, and the structure that follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leaffold.errors import LeaffoldError


class PathStep(NamedTuple):
    """A split on the path to a leaf, and whether the path continues to its right child."""

    node: int
    goes_right: bool


@dataclass(eq=False)
class TreeNodes:
    """The nodes of all trees, concatenated. Each tree starts with its root, and children follow their parent.

    A row goes to a split's right child if its value is above `threshold` or, at a categorical split, among the node's
    `split_categories`. NaN goes where `missing_goes_right` says. Both children of a leaf are the leaf itself.
    """

    tree_offsets: np.ndarray  # [trees + 1]
    tree_outputs: np.ndarray  # [trees]: the first margin that the tree adds to
    children: np.ndarray  # [nodes, 2]: left, right
    feature: np.ndarray
    threshold: np.ndarray
    missing_goes_right: np.ndarray
    zero_is_missing: np.ndarray
    is_categorical: np.ndarray
    category_offsets: np.ndarray  # [nodes + 1]
    split_categories: np.ndarray
    values: np.ndarray  # [nodes, margins per tree]
    base_score: np.ndarray  # [outputs], as margins

    @cached_property
    def is_leaf(self) -> np.ndarray:
        return self.children[:, 0] == np.arange(len(self.children))

    @cached_property
    def leaf_counts(self) -> np.ndarray:
        """Leaves per tree."""
        return np.diff(to_offsets(self.is_leaf)[self.tree_offsets])

    @cached_property
    def leaf_ids(self) -> np.ndarray:
        """Each node's index among the leaves of its tree; -1 for a split."""
        leaves_before = to_offsets(self.is_leaf)
        node_roots = np.repeat(self.tree_offsets[:-1], np.diff(self.tree_offsets))
        return np.where(self.is_leaf, leaves_before[:-1] - leaves_before[node_roots], -1)

    def get_path(self, tree: int, leaf: int) -> list[PathStep]:
        """Return the splits from the root of `tree` to `leaf`."""
        if not (0 <= tree < len(self.leaf_counts) and 0 <= leaf < self.leaf_counts[tree]):
            raise LeaffoldError(f"There is no leaf {leaf} in tree {tree}. Trees and leaves count from 0.")
        root, end = self.tree_offsets[tree : tree + 2]
        node = root + np.flatnonzero(self.is_leaf[root:end])[leaf]
        path = []
        while node != root:
            node, side = divmod(int(self._parent_edges[node]), 2)
            path.append(PathStep(node, goes_right=side == 1))
        return path[::-1]

    def get_split_categories(self, node: int) -> np.ndarray:
        """Return the category codes that go right at `node`."""
        return self.split_categories[self.category_offsets[node] : self.category_offsets[node + 1]]

    def validate_structure(self) -> None:
        """Raise if an index is out of range. The traversal kernel checks no bounds."""
        node_count = len(self.children)
        nodes = np.arange(node_count)[:, None]
        tree_sizes = np.diff(self.tree_offsets)
        index_arrays = (self.feature, self.split_categories, self.tree_outputs)
        if not (
            self.tree_offsets[0] == 0
            and (tree_sizes > 0).all()
            and self.tree_offsets[-1] == node_count == len(self.threshold) == len(self.values) == len(self.feature)
            and np.where(self.is_leaf[:, None], self.children == nodes, self.children > nodes).all()
            and (self.children < np.repeat(self.tree_offsets[1:], tree_sizes)[:, None]).all()
            and min(indices.min(initial=0) for indices in index_arrays) >= 0
            and self.tree_outputs.max(initial=0) + self.values.shape[1] <= len(self.base_score)
        ):
            raise LeaffoldError("The model's trees are damaged.")

    @cached_property
    def _parent_edges(self) -> np.ndarray:
        """Each node's index in the flattened `children`: twice its parent, plus 1 for a right child."""
        split_edges = np.flatnonzero(np.repeat(~self.is_leaf, 2))
        parent_edges = np.zeros(len(self.children), np.int64)
        parent_edges[self.children.ravel()[split_edges]] = split_edges
        return parent_edges


def to_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start of each run of `counts` items, followed by the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
