"""Converting arrays of leaf ids to a column per tree, or to Spark ML sparse vectors."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame

from leaffold.core.leaves.leaf_set import LeafSet, get_tree_columns
from leaffold.core.leaves.output import get_leaf_offsets
from leaffold.spark.execution.arrow_map import convert_columns, to_dataframe
from leaffold.spark.names import quote_column
from leaffold.spark.scoring.ml_vectors import to_sparse_vectors


def format_leaf_output(df: DataFrame, leaves: LeafSet) -> DataFrame:
    """Convert each block's array column to the format `leaves.output`. A null array gives null ids or a null vector."""
    if leaves.output == "columns":
        return df.select(*_expand_tree_columns(df.columns, leaves.tree_counts))
    if leaves.output == "one_hot" and leaves.blocks:
        from pyspark.ml.linalg import VectorUDT

        leaf_offsets = get_leaf_offsets(leaves)
        vector_types = dict.fromkeys(leaf_offsets, VectorUDT())
        encoded = convert_columns(df, vector_types, lambda name, ids: _encode_one_hot(ids, leaf_offsets[name]))
        return to_dataframe(encoded)
    return df


def _expand_tree_columns(names: list[str], tree_counts: dict[str, int]) -> Iterator[Column]:
    for name in names:
        if name in tree_counts:
            for tree, alias in enumerate(get_tree_columns(name, tree_counts[name])):
                yield quote_column(name)[tree].alias(alias)
        else:
            yield quote_column(name)


def _encode_one_hot(leaf_ids: pa.ListArray, leaf_offsets: np.ndarray) -> pa.Array:
    """`leaf_offsets` has each tree's first index in the vector, and then the vector's size."""
    from scipy.sparse import csr_matrix

    tree_count = len(leaf_offsets) - 1
    is_null = leaf_ids.is_null()
    id_matrix = leaf_ids.flatten().to_numpy().reshape(-1, tree_count)
    indices = (id_matrix + leaf_offsets[:-1]).ravel()
    row_lengths = np.where(is_null.to_numpy(zero_copy_only=False), 0, tree_count)
    indptr = np.r_[0, np.cumsum(row_lengths)]
    matrix = csr_matrix((np.ones(len(indices)), indices, indptr), shape=(len(leaf_ids), leaf_offsets[-1]))
    return to_sparse_vectors(matrix, is_null)
