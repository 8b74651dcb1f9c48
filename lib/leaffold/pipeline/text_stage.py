"""The first stage on Spark: folds, text scores and the other generated features."""

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from leaffold.config import Config
from leaffold.core.data.folds import HOLDOUT_FOLD
from leaffold.core.data.schema import get_feature_roles
from leaffold.core.data.shard import (
    ENTITY_KEY,
    FEATURES_KEY,
    FOLD,
    GROUP_HASH,
    INTERNAL_COLUMNS,
    ROW_KEY,
    SAMPLE_KEY,
    SPLIT,
    WEIGHT,
)
from leaffold.core.data.values import to_list_array
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.stages.text import TextStageResult, run_text_stage
from leaffold.pipeline.profile import TableProfile
from leaffold.spark.cluster.allocation import Cluster, WorkerAllocation
from leaffold.spark.execution.arrow_map import ArrowMapPlan
from leaffold.spark.execution.barrier import run_on_workers, select_rows
from leaffold.spark.names import quote_column

# Which features are generated depends on the data, so they leave the workers as one array column.
_FEATURES = "_leaffold_derived"
# With less data per worker, the communication costs more than one more worker saves.
_ROWS_PER_WORKER = 100_000
_BYTES_PER_WORKER = 20 * 2**20
_ADDED_FIELDS = [
    T.StructField(FOLD, T.IntegerType()),
    T.StructField(ROW_KEY, T.LongType()),
    T.StructField(GROUP_HASH, T.LongType()),
    T.StructField(SAMPLE_KEY, T.DoubleType()),
    T.StructField(WEIGHT, T.DoubleType()),
    T.StructField(ENTITY_KEY, T.LongType()),
    T.StructField(FEATURES_KEY, T.LongType()),
    T.StructField(_FEATURES, T.ArrayType(T.FloatType())),
]


def estimate_useful_workers(profile: TableProfile, cluster: Cluster) -> float:
    workers_by_size = profile.text_bytes / _BYTES_PER_WORKER
    text_count = list(profile.roles.values()).count("text")
    if cluster.local_cores and text_count:
        # A worker's threads use two cores per text, for its words and its characters, and need no communication.
        workers_by_size = min(workers_by_size, cluster.local_cores // (2 * text_count))
    return max(profile.row_count / _ROWS_PER_WORKER, workers_by_size)


def plan_text_stage(profile: TableProfile, config: Config, allocation: WorkerAllocation) -> ArrowMapPlan:
    """Return the lazy barrier stage that yields every row with its fold and features, and a `TextStageResult`."""
    # The closure must not capture the profile, which holds a DataFrame.
    roles = profile.roles
    target = profile.target
    passthrough_columns = profile.passthrough_columns

    def run_worker(table: pa.Table, communicator: Communicator) -> tuple[pa.Table, TextStageResult]:
        result, table, features = run_text_stage(table, roles, target, config, communicator)
        table = table.select([*passthrough_columns, FOLD, *INTERNAL_COLUMNS])
        return table.append_column(_FEATURES, to_list_array(features)), result

    fields = [profile.table.schema[name] for name in passthrough_columns] + _ADDED_FIELDS
    return run_on_workers(profile.table, run_worker, allocation, _build_partition_key(profile), fields)


def expand_feature_columns(output: DataFrame, featurizer: Featurizer) -> DataFrame:
    """Return the rows of `plan_text_stage`, with `split` and a column per generated feature."""
    df = select_rows(output)
    leading = [*featurizer.schema.ids, featurizer.target.column, FOLD]
    split = F.when(F.col(FOLD) == HOLDOUT_FOLD, "holdout").otherwise("train").alias(SPLIT)
    others = [name for name in df.columns if name not in (*leading, _FEATURES)]
    features = [F.expr(f"{_FEATURES}[{index}]").alias(spec.name) for index, spec in enumerate(featurizer.features)]
    return df.select(*map(quote_column, leading), split, *map(quote_column, others), *features)


def _build_partition_key(profile: TableProfile) -> Column:
    """Return a key that sends rows with equal features to one worker, whether a number is an integer or a float."""
    columns = []
    for name in sorted(get_feature_roles(profile.roles)):
        is_numeric = isinstance(profile.table.schema[name].dataType, T.NumericType)
        columns.append(quote_column(name).cast("double") if is_numeric else quote_column(name))
    return F.xxhash64(*columns)
