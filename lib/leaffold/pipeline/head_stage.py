"""The third stage: the head, trained on all workers."""

from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from leaffold.config import Config
from leaffold.core.data.shard import FOLD, INTERNAL_COLUMNS, ROW_KEY
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.stages.head import HeadStageResult, run_head_stage
from leaffold.spark.cluster.allocation import Cluster, WorkerAllocation
from leaffold.spark.execution.barrier import collect_result, run_on_workers
from leaffold.spark.names import quote_column

# With fewer rows per worker, the communication costs more than one more worker saves.
_ROWS_PER_WORKER = 200_000


def estimate_useful_workers(row_count: int, config: Config, cluster: Cluster) -> float:
    # On one machine, XGBoost's threads share the histograms that workers would have to allreduce.
    if config.head.kind == "xgboost" and cluster.local_cores:
        return 1
    return row_count / _ROWS_PER_WORKER


def train_on_workers(
    table: DataFrame,
    featurizer: Featurizer,
    leaves: LeafSet,
    config: Config,
    allocation: WorkerAllocation,
    *,
    is_in_files: bool,
) -> HeadStageResult:
    """Run the head stage. A head that reads leaf indices recomputes them, which is faster than a shuffle of them."""
    # The text models' weights are large, and not used here.
    featurizer = replace(featurizer, generators=[], embedder=None)

    def run_worker(partition: pa.Table, communicator: Communicator) -> tuple[None, HeadStageResult]:
        return None, run_head_stage(partition, featurizer, leaves, config, communicator)

    names = [featurizer.target.column, FOLD, *INTERNAL_COLUMNS, *featurizer.encoder.columns, *leaves.columns]
    table = table.select(*map(quote_column, dict.fromkeys(names)))
    # A checkpoint of a barrier stage stays a barrier, and Spark refuses to merge its partitions without a shuffle.
    partition_key = None if allocation.workers == 1 and is_in_files else F.col(ROW_KEY)
    return collect_result(run_on_workers(table, run_worker, allocation, partition_key, []))
