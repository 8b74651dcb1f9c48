"""The TF-IDF matrix as a table, for users who want only the vectors."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from leaffold.core.features.featurizer import Featurizer
from leaffold.core.inspection.words import get_word_models
from leaffold.errors import LeaffoldError
from leaffold.pipeline.profile import TableProfile
from leaffold.spark.execution.arrow_map import ArrowMapPlan
from leaffold.spark.execution.broadcast import Broadcast
from leaffold.spark.io.arrow_types import to_arrow_schema
from leaffold.spark.names import quote_column
from leaffold.spark.scoring.ml_vectors import to_sparse_vectors


def build_tfidf_table(profile: TableProfile, featurizer: Featurizer) -> DataFrame:
    """Return the ids, the label, and each text's word vector as a `pyspark.ml` sparse vector, `<column>_tfidf`."""
    texts = featurizer.schema.get_columns("text")
    if not texts:
        raise LeaffoldError("There is no text column, so there is no TF-IDF matrix to write.")
    key_columns = [*featurizer.schema.ids, featurizer.target.column]
    vectorizers = Broadcast(profile.table.sparkSession, [tfidf for tfidf, _ in get_word_models(featurizer)])
    vector_fields = [T.StructField(f"{name}_tfidf", VectorUDT()) for name in texts]
    schema = T.StructType([profile.table.schema[name] for name in key_columns] + vector_fields)
    arrow_schema = to_arrow_schema(schema)

    def vectorize_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            table = pa.table(batch.columns[len(key_columns) :], texts)
            vectors = [to_sparse_vectors(tfidf.to_matrix(table).to_scipy()) for tfidf in vectorizers.get()]
            yield pa.RecordBatch.from_arrays(batch.columns[: len(key_columns)] + vectors, schema=arrow_schema)

    inputs = profile.table.select(*map(quote_column, key_columns + texts))
    return ArrowMapPlan(inputs, vectorize_batches, schema).to_dataframe()
