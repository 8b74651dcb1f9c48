"""Spark ML sparse vectors, built as Arrow arrays."""

from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_type

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_SPARSE_TYPE_TAG = 0


def to_sparse_vectors(matrix: "csr_matrix", is_null: pa.Array | None = None) -> pa.StructArray:
    """Return the rows of `matrix` in the layout of VectorUDT: type tag, size, indices and values."""
    from pyspark.ml.linalg import VectorUDT

    matrix.sort_indices()
    row_count, column_count = matrix.shape
    arrays = [
        pa.repeat(_SPARSE_TYPE_TAG, row_count),
        pa.repeat(column_count, row_count),
        pa.ListArray.from_arrays(matrix.indptr, matrix.indices),
        pa.ListArray.from_arrays(matrix.indptr, matrix.data),
    ]
    fields = list(to_arrow_type(VectorUDT.sqlType()))
    typed_arrays = [array.cast(field.type) for array, field in zip(arrays, fields, strict=True)]
    return pa.StructArray.from_arrays(typed_arrays, fields=fields, mask=is_null)
