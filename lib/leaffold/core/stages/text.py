"""The first stage, as each worker runs it: folds, text scores and the other generated features."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.folds import HOLDOUT_FOLD
from leaffold.core.data.shard import FOLD, GROUP_HASH, ROW_KEY, SAMPLE_KEY, WEIGHT, DataShard
from leaffold.core.features.featurizer import Featurizer, fit_featurizer
from leaffold.core.inspection.report_samples import TextSamples, collect_text_samples
from leaffold.core.metrics_schema import FeatureMetrics
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable
from leaffold.core.stages.leaves import compute_sample_keys
from leaffold.core.stages.splitting import create_shard
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

_TOO_SMALL_WARNING = "The table is too small to validate, so there is no holdout, and nothing is chosen by validation."


@serializable("stage_text_result")
@dataclass
class TextStageResult:
    featurizer: Featurizer
    metrics: FeatureMetrics
    samples: TextSamples
    training_row_count: int
    holdout_row_count: int

    @property
    def warnings(self) -> list[str]:
        return self.samples.warnings if self.featurizer.folds.has_validation else [_TOO_SMALL_WARNING]


def run_text_stage(
    table: pa.Table, roles: dict[str, str], target: Target, config: "Config", communicator: Communicator
) -> tuple[TextStageResult, pa.Table, np.ndarray]:
    """Return the result, this worker's rows with `FOLD` and the internal columns, and their out-of-fold features."""
    shard = create_shard(table, roles, target, config, communicator)
    featurizer, feature_matrix, metrics = fit_featurizer(shard, roles, config)
    result = TextStageResult(
        featurizer=featurizer,
        metrics=metrics,
        samples=collect_text_samples(shard, table, featurizer, roles, config),
        training_row_count=shard.allreduce_count(~shard.in_holdout),
        holdout_row_count=shard.allreduce_count(shard.in_holdout),
    )
    return result, _add_internal_columns(shard), feature_matrix


def _add_internal_columns(shard: DataShard) -> pa.Table:
    """Return the table from which `DataShard.from_feature_table` restores the shard."""
    columns = {
        FOLD: np.where(shard.in_holdout, HOLDOUT_FOLD, shard.split_index),
        ROW_KEY: shard.row_key.view(np.int64),
        GROUP_HASH: shard.group_hash.view(np.int64),
        SAMPLE_KEY: compute_sample_keys(shard),
        WEIGHT: shard.weight,
    }
    return pa.table([*shard.table.columns, *columns.values()], [*shard.table.column_names, *columns])
