"""Leaf ids as pandas columns, in the format that `leaves.output` names."""

from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.shard import SEEN_BY_LEAVES
from leaffold.core.leaves.leaf_set import LeafSet, get_leaf_column, get_tree_columns
from leaffold.core.trees.nodes import to_offsets

if TYPE_CHECKING:
    from pandas.arrays import IntegerArray


def get_leaf_offsets(leaves: LeafSet) -> dict[str, np.ndarray]:
    """Return, by output column, the offset of each tree in the block's one-hot vector, followed by its size."""
    return {get_leaf_column(block.name): to_offsets(block.leaf_counts).astype(np.int32) for block in leaves.blocks}


def format_leaf_output(arrays: dict[str, np.ndarray], leaves: LeafSet) -> dict[str, "np.ndarray | IntegerArray"]:
    """Return the arrays of `transform` as pandas columns. A one-hot vector is a SciPy matrix of one row."""
    from pandas.arrays import IntegerArray

    columns: dict[str, np.ndarray | IntegerArray] = {}
    leaf_offsets = get_leaf_offsets(leaves)
    for name, array in arrays.items():
        if name not in leaf_offsets:
            columns[name] = to_cells(array)
            continue
        is_withheld = SEEN_BY_LEAVES in arrays and name in leaves.withheld_columns
        is_null = arrays[SEEN_BY_LEAVES] if is_withheld else np.zeros(len(array), bool)
        if leaves.output == "columns":
            for tree_column, ids in zip(get_tree_columns(name, array.shape[1]), array.T, strict=True):
                columns[tree_column] = IntegerArray(ids, is_null) if is_null.any() else ids
        else:
            cells = to_cells(array) if leaves.output == "array" else _to_one_hot_cells(array, leaf_offsets[name])
            cells[is_null] = None
            columns[name] = cells
    return columns


def to_cells(array: np.ndarray) -> np.ndarray:
    """Return a matrix as a column with an array in each cell, and a vector as it is."""
    return array if array.ndim == 1 else np.fromiter(array, object, len(array))


def _to_one_hot_cells(ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_matrix

    shape = (1, offsets[-1])
    tree_count = ids.shape[1]
    vectors = (
        csr_matrix((np.ones(tree_count, np.float32), indices, [0, tree_count]), shape) for indices in ids + offsets[:-1]
    )
    return np.fromiter(vectors, object, len(ids))
