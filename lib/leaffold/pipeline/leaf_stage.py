"""The second stage: ensembles fitted on a bounded sample, and the feature table with their leaf ids."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from leaffold.config import Config
from leaffold.core.data.folds import HOLDOUT_FOLD
from leaffold.core.data.shard import (
    FOLD,
    GROUP_HASH,
    INTERNAL_COLUMNS,
    ROW_KEY,
    SAMPLE_KEY,
    SEEN_BY_LEAVES,
    SPLIT,
    WEIGHT,
)
from leaffold.core.leaves.leaf_set import LeafSet, create_empty_leaf_set
from leaffold.core.runtime.resources import count_cores
from leaffold.core.stages.leaves import fit_leaf_set, plan_leaf_sample, resolve_leaf_mode
from leaffold.core.stages.text import TextStageResult
from leaffold.io.external_models import load_external_models
from leaffold.spark.execution.arrow_map import LazyTable, to_dataframe
from leaffold.spark.execution.collect import collect_arrow
from leaffold.spark.execution.udf import apply_udf_packed, unpack_arrays
from leaffold.spark.names import quote_column
from leaffold.spark.scoring.leaf_output import format_leaf_output
from leaffold.spark.scoring.predictions import get_leaf_outputs, withhold_leaves


def fit_leaves(table: DataFrame, text: TextStageResult, config: Config) -> LeafSet:
    """Collect the planned sample, and fit the ensembles on the driver."""
    if not config.leaves.blocks:
        return create_empty_leaf_set(resolve_leaf_mode(config))
    featurizer = text.featurizer
    plan = plan_leaf_sample(text.training_row_count, featurizer.folds, config)
    training = table.where(F.col(FOLD) >= plan.first_fold).drop(SPLIT, GROUP_HASH)
    # With time, the sample keys are not uniform.
    key_bound = None if featurizer.folds.time else (1.05 * plan.row_count + 1000) / text.training_row_count
    sample = _collect_lowest_keys(training, plan.row_count + 1, key_bound, featurizer.target.column)
    return fit_leaf_set(sample, plan.row_count, featurizer, config, load_external_models(config.leaves), count_cores())


def _collect_lowest_keys(training: DataFrame, row_count: int, key_bound: float | None, label: str) -> pa.Table:
    """Return the `row_count` rows with the lowest sample keys, which are probably all below `key_bound`.

    Each partition sends its lowest `row_count` rows to one task, which would grow with the table without the bound.
    """
    order = [quote_column(name) for name in (SAMPLE_KEY, ROW_KEY, label, WEIGHT)]
    while key_bound and key_bound < 1:
        sample = collect_arrow(training.where(F.col(SAMPLE_KEY) < key_bound).orderBy(*order).limit(row_count))
        if sample.num_rows == row_count:
            return sample
        # Groups of unequal size can leave too few rows.
        key_bound *= 4
    return collect_arrow(training.orderBy(*order).limit(row_count))


def build_feature_table(table: DataFrame, leaves: LeafSet) -> LazyTable:
    """Return the table that is published as features/."""
    outputs = get_leaf_outputs(leaves)
    if leaves.blocks:
        table = table.withColumn(SEEN_BY_LEAVES, (F.col(FOLD) != HOLDOUT_FOLD) & (F.col(SAMPLE_KEY) <= leaves.boundary))
    table = apply_udf_packed(table.drop(*INTERNAL_COLUMNS), leaves, LeafSet.predict_leaves, leaves.columns, outputs)
    arrays = unpack_arrays(withhold_leaves(table, leaves), outputs)
    return arrays if leaves.output == "array" else format_leaf_output(to_dataframe(arrays), leaves)
