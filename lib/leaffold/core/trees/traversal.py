"""Tree traversal without data-dependent branches.

A batch of rows is first copied into feature slots: one per column and per way in which splits treat its missing values.
Every kind of split then takes the same few instructions, and the processor pipelines the rows of a batch.
"""

from typing import NamedTuple

import numpy as np

from leaffold.core.runtime.jit import inline, kernel
from leaffold.core.trees.nodes import TreeNodes
from leaffold.errors import LeaffoldError

_BATCH_ROWS = 128
# Where zero counts as missing, so does any value of at most this magnitude.
ZERO_THRESHOLD = float(np.float32(1e-35))

# The columns of `TraversalLayout.feature_slots`, `.trees` and `.nodes`. A node's first two are its children.
_SLOT_FEATURE, _SLOT_MISSING_GOES_RIGHT, _SLOT_ZERO_IS_MISSING, _SLOT_CODE_COUNT = range(4)
_TREE_ROOT, _TREE_BALANCED_DEPTH, _TREE_HAS_CATEGORIES, _TREE_FIRST_OUTPUT = range(4)
_NODE_SLOT = 2
_NODE_BIT_OFFSET = 3
_NODE_FIELD_COUNT = 4


class TraversalLayout(NamedTuple):
    """A forest as `traverse_trees` reads it. Numba dispatches on plain arrays much faster than on records."""

    # [slots, 4]. The code count is 0 for a numeric feature.
    feature_slots: np.ndarray
    # [trees, 4]
    trees: np.ndarray
    # [nodes * 4]. The bit offset is where the node's category set starts in `category_bits`.
    nodes: np.ndarray
    thresholds: np.ndarray
    category_bits: np.ndarray
    leaf_ids: np.ndarray


def build_layout(forest: TreeNodes) -> TraversalLayout:
    splits = np.flatnonzero(~forest.is_leaf)
    is_categorical = forest.is_categorical[splits]
    # From its lowest bit, a slot's key holds missing_goes_right, zero_is_missing, is_categorical and the feature.
    split_keys = forest.feature[splits].astype(np.int64) * 8 + is_categorical * 4
    split_keys += forest.zero_is_missing[splits] * 2 + forest.missing_goes_right[splits]
    slot_keys, split_slots = np.unique(split_keys, return_inverse=True)
    nodes = np.zeros((len(forest.feature), _NODE_FIELD_COUNT), np.uint32)
    nodes[:, :2] = forest.children
    nodes[splits, _NODE_SLOT] = split_slots

    category_nodes = np.repeat(np.arange(len(nodes)), np.diff(forest.category_offsets))
    code_counts = np.zeros(len(slot_keys), np.int64)
    code_counts[split_slots[is_categorical]] = 1
    np.maximum.at(code_counts, nodes[category_nodes, _NODE_SLOT], forest.split_categories.astype(np.int64) + 1)

    # A set takes a bit per code, after one that stays clear for other values. Numeric splits share bit 0.
    set_sizes = code_counts[split_slots[is_categorical]] + 1
    if set_sizes.sum() >= 2**32:  # Bit offsets are uint32.
        raise LeaffoldError(
            f"The trees' category codes, up to {forest.split_categories.max():,}, are too large to look up."
        )
    nodes[splits[is_categorical], _NODE_BIT_OFFSET] = np.cumsum(set_sizes) - set_sizes + 1
    bits = np.zeros(set_sizes.sum() // 32 * 32 + 32, bool)
    bits[nodes[category_nodes, _NODE_BIT_OFFSET] + forest.split_categories + 1] = True

    roots = forest.tree_offsets[:-1]
    balanced_depths = np.ceil(np.log2(forest.leaf_counts))
    has_categories = np.logical_or.reduceat(forest.is_categorical, roots) if len(roots) else roots
    return TraversalLayout(
        feature_slots=np.column_stack([slot_keys >> 3, slot_keys & 1, slot_keys & 2, code_counts]),
        trees=np.column_stack([roots, balanced_depths, has_categories, forest.tree_outputs]).astype(np.uint32),
        nodes=nodes.ravel(),
        thresholds=forest.threshold,
        category_bits=np.packbits(bits, bitorder="little").view("<u4"),
        # An id that overflowed would mark its leaf as a split, and `traverse_trees` would loop forever.
        leaf_ids=forest.leaf_ids.clip(max=np.iinfo(np.int16).max).astype(np.int16),
    )


@inline
def _select_child(
    node: np.uint64,
    row_offset: np.uint64,
    has_categories: bool,
    numbers: np.ndarray,
    codes: np.ndarray,
    nodes: np.ndarray,
    thresholds: np.ndarray,
    category_bits: np.ndarray,
) -> np.uint64:
    # Unsigned indices avoid Numba's check for negative ones.
    node_offset = node * np.uint64(_NODE_FIELD_COUNT)
    cell = row_offset + nodes[node_offset + np.uint64(_NODE_SLOT)]
    goes_right = np.uint64(not numbers[cell] <= thresholds[node])
    if has_categories:
        bit = np.uint64(nodes[node_offset + np.uint64(_NODE_BIT_OFFSET)]) + codes[cell]
        goes_right |= (category_bits[bit >> np.uint64(5)] >> (bit & np.uint64(31))) & np.uint64(1)
    return np.uint64(nodes[node_offset + goes_right])


@kernel
def traverse_trees(
    x: np.ndarray,
    slots: np.ndarray,
    trees: np.ndarray,
    nodes: np.ndarray,
    thresholds: np.ndarray,
    bits: np.ndarray,
    leaf_ids: np.ndarray,
    values: np.ndarray,
    leaves: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Write `leaves` if it has rows, and otherwise add to `margins`. `slots` to `leaf_ids` are a `TraversalLayout`."""
    stride = np.uint64(max(len(slots), 1))
    cell_count = min(len(x), _BATCH_ROWS) * max(len(slots), 1)
    numbers = np.empty(cell_count, np.float64)
    codes = np.empty(cell_count, np.uint32)
    row_nodes = np.empty(_BATCH_ROWS, np.uint32)
    active_rows = np.empty(_BATCH_ROWS, np.uint32)
    for start in range(0, len(x), _BATCH_ROWS):
        row_count = np.uint64(min(_BATCH_ROWS, len(x) - start))
        first_row = np.uint64(start)
        for row in range(row_count):
            for slot in range(np.uint64(len(slots))):
                number = np.float64(x[first_row + row, slots[slot, _SLOT_FEATURE]])
                code = 0
                if number != number or (slots[slot, _SLOT_ZERO_IS_MISSING] and abs(number) <= ZERO_THRESHOLD):
                    # NaN is at or below no threshold, and minus infinity is at or below every one.
                    number = np.float64(np.nan if slots[slot, _SLOT_MISSING_GOES_RIGHT] else -np.inf)
                elif slots[slot, _SLOT_CODE_COUNT]:
                    code = int(number) + 1 if 0 <= number < slots[slot, _SLOT_CODE_COUNT] else 0
                    number = np.float64(-np.inf)
                numbers[row * stride + slot] = number
                codes[row * stride + slot] = code

        for tree in range(np.uint64(len(trees))):
            has_categories = trees[tree, _TREE_HAS_CATEGORIES] != 0
            for row in range(row_count):
                row_nodes[row] = trees[tree, _TREE_ROOT]
            # A leaf is its own child, so all rows can take the same number of steps.
            for _ in range(trees[tree, _TREE_BALANCED_DEPTH]):
                for row in range(row_count):
                    row_nodes[row] = _select_child(
                        np.uint64(row_nodes[row]), row * stride, has_categories, numbers, codes, nodes, thresholds, bits
                    )
            # Deeper than that, only rows that have not reached a leaf continue. The list is compacted without a branch.
            active_count = np.uint64(0)
            for row in range(row_count):
                active_rows[active_count] = row
                active_count += np.uint64(leaf_ids[row_nodes[row]] < 0)
            while active_count:
                previous_count = active_count
                active_count = np.uint64(0)
                for index in range(previous_count):
                    active_row = np.uint64(active_rows[index])
                    node = np.uint64(row_nodes[active_row])
                    child = _select_child(
                        node, active_row * stride, has_categories, numbers, codes, nodes, thresholds, bits
                    )
                    row_nodes[active_row] = child
                    active_rows[active_count] = active_row
                    active_count += np.uint64(leaf_ids[child] < 0)

            if len(leaves):
                for row in range(row_count):
                    leaves[first_row + row, tree] = leaf_ids[row_nodes[row]]
            else:
                for output in range(np.uint64(values.shape[1])):
                    for row in range(row_count):
                        column = trees[tree, _TREE_FIRST_OUTPUT] + output
                        margins[first_row + row, column] += values[row_nodes[row], output]
