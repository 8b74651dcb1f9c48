"""Encoding texts with a frozen transformer. Each distinct text is encoded once, and cached under its hash."""

import time
import uuid
from collections.abc import Iterator
from functools import reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from leaffold.core.data import values
from leaffold.core.transformers.transformer import Transformer, get_vector_column, to_vector_array
from leaffold.io.sources import escape_glob
from leaffold.io.storage import Location
from leaffold.log import log
from leaffold.pipeline.checkpoints import CheckpointStore
from leaffold.pipeline.language.chunks import load_on_worker, run_in_chunks
from leaffold.pipeline.summary import format_count
from leaffold.spark.execution.broadcast import Broadcast
from leaffold.spark.execution.udf import OutputColumn, apply_udf
from leaffold.spark.io.writer import get_spark_uri, write_parquet
from leaffold.spark.names import quote_column

# `seconds` is the encoding time of the text's batch, divided by the batch's size.
_CACHE_SCHEMA = "key binary, vector array<float>, seconds float"
_TEXT = "_leaffold_text"
_TEXT_KEY = "_leaffold_text_key"
_MIN_TEXTS_PER_TASK = 64
_HASH_RANGE = 2**40


def add_vectors(
    table: DataFrame,
    text_columns: list[str],
    transformer: Transformer,
    slot_count: int,
    checkpoints: CheckpointStore,
    cache_directory: Location | None,
) -> DataFrame:
    """Add a vector column per text column. Vectors in `cache_directory` are reused, and new ones are written to it."""
    column_texts = (
        _add_text_key(table.select(quote_column(column)), column).select(_TEXT_KEY, _TEXT) for column in text_columns
    )
    pending_texts = reduce(DataFrame.union, column_texts).toDF("key", "text").distinct()
    vector_tables = []
    cache_message = ""
    if cache_directory and cache_directory.list_files():
        cached_vectors = _read_vectors(table.sparkSession, cache_directory)
        vector_tables.append(cached_vectors)
        pending_texts = pending_texts.join(cached_vectors.select("key"), "key", "left_anti")
        cache_message = f"; the rest are in {cache_directory}"
    pending_texts = checkpoints.save_table("texts", pending_texts)
    text_count = pending_texts.count()
    log.info(f"  {format_count(text_count, 'distinct text')} to encode{cache_message}")
    if text_count:
        vector_tables += _encode_texts(pending_texts, text_count, transformer, slot_count, checkpoints, cache_directory)
    # Two runs that share a cache may both have added the same text.
    vectors = reduce(DataFrame.union, vector_tables).select("key", "vector").dropDuplicates(["key"])
    for column in text_columns:
        column_vectors = vectors.toDF(_TEXT_KEY, get_vector_column(column))
        table = _add_text_key(table, column).drop(_TEXT).join(column_vectors, _TEXT_KEY, "left").drop(_TEXT_KEY)
    return table


def _encode_texts(
    texts: DataFrame,
    text_count: int,
    transformer: Transformer,
    slot_count: int,
    checkpoints: CheckpointStore,
    cache_directory: Location | None,
) -> list[DataFrame]:
    """Return a materialized table of vectors per chunk."""
    spark = texts.sparkSession
    broadcast = Broadcast(spark, transformer)
    uniform_hash = F.pmod(F.xxhash64("key"), F.lit(_HASH_RANGE)) / _HASH_RANGE
    vector_tables = []

    def encode_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        worker_transformer = load_on_worker(broadcast)
        for batch in batches:
            start_time = time.perf_counter()
            vectors = worker_transformer.encode(batch["text"].to_pylist())
            vector_array = to_vector_array(vectors).cast(pa.list_(pa.float32()))
            seconds_per_text = (time.perf_counter() - start_time) / max(1, len(batch))
            seconds = pa.array(np.full(len(batch), seconds_per_text, np.float32))
            yield pa.record_batch([batch["key"], vector_array, seconds], ["key", "vector", "seconds"])

    def encode_chunk(start: float, end: float) -> float:
        chunk = texts.where((uniform_hash >= start) & (uniform_hash < end)).repartition(slot_count)
        vectors = chunk.mapInArrow(encode_partition, _CACHE_SCHEMA)  # type: ignore[arg-type]
        if cache_directory:
            chunk_directory = cache_directory / uuid.uuid4().hex
            write_parquet(vectors, chunk_directory)
            vectors = _read_vectors(spark, chunk_directory)
        else:
            vectors = checkpoints.save_table("vectors", vectors)
        vector_tables.append(vectors)
        total_seconds = vectors.agg(F.sum("seconds")).collect()[0][0] or 0
        return total_seconds / slot_count

    run_in_chunks("Encoding", encode_chunk, _MIN_TEXTS_PER_TASK * slot_count / text_count)
    return vector_tables


def _add_text_key(table: DataFrame, column: str) -> DataFrame:
    """Add the text of `column`, as `values.to_texts` reads it, and that text's hash."""
    if isinstance(table.schema[column].dataType, T.StringType):
        table = table.withColumn(_TEXT, F.coalesce(quote_column(column), F.lit("")))
    else:
        table = apply_udf(table, None, _convert_to_texts, [column], {_TEXT: OutputColumn(T.StringType())})
    return table.withColumn(_TEXT_KEY, F.unhex(F.sha2(_TEXT, 256)))


def _convert_to_texts(_: None, table: pa.Table) -> dict[str, np.ndarray]:
    return {_TEXT: values.to_texts(table.column(0)).to_numpy(zero_copy_only=False)}


def _read_vectors(spark: SparkSession, directory: Location) -> DataFrame:
    path = escape_glob(get_spark_uri(spark, directory))
    return spark.read.schema(_CACHE_SCHEMA).parquet(path, recursiveFileLookup=True)
