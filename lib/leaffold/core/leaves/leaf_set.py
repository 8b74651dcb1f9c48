"""The leaf blocks of a model, and which rows they were fitted on.

Every row has a sample key: its time, or else a hash that its group or entity shares. The leaf training set, which the
docs call part A, is the training rows with the lowest keys.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.shard import SAMPLE_KEY, DataShard
from leaffold.core.leaves.seen_rows import SeenRows
from leaffold.core.serialization import serializable
from leaffold.core.trees import LeafBlock
from leaffold.core.trees.nodes import to_offsets
from leaffold.errors import LeaffoldError, suggest_name

if TYPE_CHECKING:
    import pandas as pd


# The `boundary` of an empty leaf training set.
NO_BOUNDARY = -float(np.finfo(np.float64).max)
# In held_out mode, the leaf id of a row in the leaf training set.
WITHHELD = -1


@serializable("leaf_set", stored_names={"external_blocks": "own"})
@dataclass
class LeafSet:
    """All leaf blocks of a model.

    Attributes:
        mode: The resolved `leaves.mode`.
        boundary: The highest sample key in the leaf training set.
        output: `leaves.output`.
        external_blocks: The names of the blocks that the user trained, which did not see the leaf training set.
        seen_rows: Finds the leaf training set in other tables. None without blocks, and in models from version 0.1.0.
    """

    blocks: list[LeafBlock]
    mode: str
    boundary: float
    output: str = "array"
    external_blocks: list[str] = field(default_factory=list)
    seen_rows: SeenRows | None = None

    @property
    def columns(self) -> list[str]:
        """The columns that the blocks read."""
        return list(dict.fromkeys(name for block in self.blocks for name in block.columns))

    @property
    def tree_counts(self) -> dict[str, int]:
        """The number of trees in each block, by its output column."""
        return {get_leaf_column(block.name): len(block.leaf_counts) for block in self.blocks}

    @property
    def withheld_columns(self) -> list[str]:
        """The output columns that are null in the leaf training set."""
        if self.mode != "held_out":
            return []
        return [get_leaf_column(block.name) for block in self.blocks if block.name not in self.external_blocks]

    @cached_property
    def leaf_offsets(self) -> np.ndarray:
        """[trees + 1]: the index of each tree's first leaf, with the leaves of all blocks numbered consecutively."""
        return to_offsets(np.concatenate([np.zeros(0, np.int64), *(block.leaf_counts for block in self.blocks)]))

    def get_block(self, name: str) -> LeafBlock:
        blocks = {block.name: block for block in self.blocks}
        if name not in blocks:
            available = ", ".join(blocks) or "none"
            raise LeaffoldError(
                f"There is no leaf block {name!r}.{suggest_name(name, blocks)} This model has {available}."
            )
        return blocks[name]

    def list_rules(self, name: str | None = None) -> "pd.DataFrame":
        """Return a row per leaf of the block `name`, or of all blocks."""
        import pandas as pd

        blocks = self.blocks if name is None else [self.get_block(name)]
        if not blocks:
            raise LeaffoldError("This model has no leaf blocks, so it has no rules.")
        rules = pd.concat({block.name: block.list_rules() for block in blocks}, names=["block"])
        return rules.reset_index("block").reset_index(drop=True)

    def predict_leaves(self, table: pa.Table) -> dict[str, np.ndarray]:
        """Return int16 [rows, trees] for each block, by its output column."""
        return {get_leaf_column(block.name): block.predict_leaves(table) for block in self.blocks}

    def predict_leaf_matrix(self, table: pa.Table, seen_mask: np.ndarray | None = None) -> np.ndarray:
        """Return int16 [rows, trees] for all blocks. In the rows of `seen_mask`, `withheld_columns` are WITHHELD."""
        leaves = self.predict_leaves(table)
        if seen_mask is not None:
            for name in self.withheld_columns:
                leaves[name][seen_mask] = WITHHELD
        return np.hstack([np.empty((table.num_rows, 0), np.int16), *leaves.values()])

    def find_seen_rows(self, table: pa.Table, time_column: str | None) -> np.ndarray:
        """Return a mask of the leaf training set in a raw table, which has no sample keys."""
        assert self.seen_rows
        is_seen = self.seen_rows.contains(table)
        if time_column:
            is_seen &= ~(values.to_float64(table[time_column], time_column) > self.boundary)
        return is_seen

    def get_seen_mask(self, shard: DataShard) -> np.ndarray:
        """Return a mask of the leaf training set in `shard`, from its sample keys."""
        if all(block.name in self.external_blocks for block in self.blocks):
            return np.zeros(len(shard), bool)
        return ~shard.in_holdout & (shard.table[SAMPLE_KEY].to_numpy() <= self.boundary)


def get_leaf_column(block_name: str) -> str:
    return f"leaves_{block_name}"


def get_tree_columns(leaf_column: str, tree_count: int) -> list[str]:
    """Return the columns that replace `leaf_column` with `output: columns`."""
    return [f"{leaf_column}_{tree}" for tree in range(tree_count)]


def create_empty_leaf_set(mode: str = "hybrid") -> LeafSet:
    return LeafSet([], mode, NO_BOUNDARY)
