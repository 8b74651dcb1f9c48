"""Assigning rows to fine-tuning steps in Spark, and reading them back as batches on a worker.

A row's step within an epoch is a hash of its key and the epoch, so the batches do not depend on the partitioning.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from leaffold.core.data.folds import HOLDOUT_FOLD
from leaffold.core.data.shard import FOLD, ROW_KEY, WEIGHT
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.adapters import TrainingBatch
from leaffold.spark.names import quote_column

_TEXT_PREFIX = "text"
_EPOCH_SCHEMA = (
    "split_index int, model_index int, partition_key long, epoch long, steps_per_epoch long, start_step long, "
    "end_step long"
)


@dataclass(frozen=True)
class StepRange:
    """The steps from `start` to before `end` of a model that trains on the splits `split_indices`."""

    split_indices: list[int]
    steps_per_epoch: int
    start: int
    end: int


def select_training_rows(table: DataFrame, featurizer: Featurizer, text_columns: list[str]) -> DataFrame:
    """Return the rows of positive weight, with the columns split_index, key, label, weight, text0, text1, ..."""
    split_index = F.when(F.col(FOLD) == HOLDOUT_FOLD, featurizer.folds.fold_count).otherwise(F.col(FOLD))
    return table.select(
        split_index.alias("split_index"),
        F.col(ROW_KEY).alias("key"),
        quote_column(featurizer.target.column).alias("label"),
        F.col(WEIGHT).alias("weight"),
        *(quote_column(column).alias(f"{_TEXT_PREFIX}{index}") for index, column in enumerate(text_columns)),
    ).where("weight > 0")


def assign_steps(training_rows: DataFrame, ranges_by_model: dict[int, StepRange]) -> DataFrame:
    """Return the rows of each model's steps, with one partition per model, sorted by step."""
    spark = training_rows.sparkSession
    partition_keys = _find_partition_keys(spark, len(ranges_by_model))
    epochs = [
        (split_index, model_index, partition_key, epoch, steps.steps_per_epoch, steps.start, steps.end)
        for (model_index, steps), partition_key in zip(ranges_by_model.items(), partition_keys, strict=True)
        for epoch in range(steps.start // steps.steps_per_epoch, math.ceil(steps.end / steps.steps_per_epoch))
        for split_index in steps.split_indices
    ]
    step_in_epoch = F.pmod(F.xxhash64("key", "epoch"), F.col("steps_per_epoch"))
    return (
        training_rows.join(F.broadcast(spark.createDataFrame(epochs, _EPOCH_SCHEMA)), "split_index")
        .withColumn("step_index", F.col("epoch") * F.col("steps_per_epoch") + step_in_epoch)
        .where("step_index >= start_step and step_index < end_step")
        .repartition(len(ranges_by_model), "partition_key")
        .sortWithinPartitions("model_index", "step_index", "key", "label", "weight")
        .select("model_index", "step_index", "label", "weight", *_get_text_columns(training_rows.columns))
    )


def read_training_batches(
    record_batches: Iterable[pa.RecordBatch], target: Target
) -> Iterator[tuple[int, Iterator[TrainingBatch]]]:
    """Yield each model's index and its lazily read batches, from a partition of `assign_steps`."""
    slices = (step_slice for record_batch in record_batches for step_slice in _split_by_step(record_batch))
    for model_index, model_slices in groupby(slices, lambda step_slice: step_slice["model_index"][0].as_py()):
        yield model_index, _merge_step_slices(model_slices, target)


def _find_partition_keys(spark: SparkSession, partition_count: int) -> list[int]:
    """Return a key per partition that Spark's hash partitioner sends to that partition."""
    partition_index = F.pmod(F.hash("id"), F.lit(partition_count))
    return [key for _, key in spark.range(100 * partition_count).groupBy(partition_index).min("id").collect()]


def _split_by_step(record_batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    is_new_step = np.diff(record_batch["step_index"].to_numpy(), prepend=-1) != 0
    is_new_model = np.diff(record_batch["model_index"].to_numpy(), prepend=-1) != 0
    offsets = [*np.flatnonzero(is_new_step | is_new_model), len(record_batch)]
    return (record_batch.slice(start, end - start) for start, end in pairwise(offsets))


def _merge_step_slices(slices: Iterator[pa.RecordBatch], target: Target) -> Iterator[TrainingBatch]:
    """Yield a batch per step. One step's rows may span several Arrow record batches."""
    for step_index, step_slices in groupby(slices, lambda step_slice: step_slice["step_index"][0].as_py()):
        table = pa.Table.from_batches(list(step_slices))
        texts = table.select(_get_text_columns(table.column_names))
        yield TrainingBatch(step_index, texts, target.encode(table["label"]), table["weight"].to_numpy())


def _get_text_columns(columns: list[str]) -> list[str]:
    return [column for column in columns if column.startswith(_TEXT_PREFIX)]
