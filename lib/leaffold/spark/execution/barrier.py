"""Running a function on N workers that share a communicator, each with its partition as an Arrow table."""

import json
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BinaryType, IntegerType, StructField, StructType

from leaffold.core import serialization
from leaffold.core.runtime import spill
from leaffold.core.runtime.communicator import Communicator
from leaffold.spark.cluster.allocation import WorkerAllocation
from leaffold.spark.execution.arrow_map import ArrowMapPlan, Batches, LazyTable, to_dataframe
from leaffold.spark.execution.chunks import join_chunks, split_into_chunks
from leaffold.spark.io.arrow_types import to_arrow_schema

if TYPE_CHECKING:
    from xgboost.tracker import RabitTracker

# Returns this worker's output rows, if any, and a serializable result that is the same on all workers.
WorkerFunction = Callable[[pa.Table, Communicator], tuple[pa.Table | None, Any]]

# The serialized result is returned in extra rows of the output, since Spark Connect has no other channel.
# These two column names are stored in checkpoints.
_CHUNK_INDEX = "_leaffold_piece"
_CHUNK_CONTENT = "_leaffold_content"
_BATCH_ROWS = 20_000
_TRACKER_SHUTDOWN_SECONDS = 60


def run_on_workers(
    df: DataFrame,
    function: WorkerFunction,
    allocation: WorkerAllocation,
    partition_key: Column | None,
    output_fields: list[StructField],
) -> ArrowMapPlan:
    """Plan a stage that calls `function` once on each worker. With several workers, it is a barrier stage.

    Args:
        df: The input rows.
        function: Receives the worker's rows and the communicator.
        allocation: The number of workers and threads, and whether they spill.
        partition_key: Rows with equal keys go to the same worker. A single worker may pass None, and then computes
            `df` itself, which is faster than a shuffle if `df` is only a scan.
        output_fields: The schema of the rows that `function` returns.

    Returns:
        The plan. Persist its output before calling both `select_rows` and `collect_result`, or it runs twice.
    """
    input_names = df.columns
    input_schema = to_arrow_schema(df.schema)
    nullable_fields = [StructField(field.name, field.dataType) for field in output_fields]
    chunk_fields = [StructField(_CHUNK_INDEX, IntegerType()), StructField(_CHUNK_CONTENT, BinaryType())]
    spark_schema = StructType(nullable_fields + chunk_fields)
    output_schema = to_arrow_schema(spark_schema)

    def run_task(batches: Batches) -> Batches:
        with spill.spill_to(_get_spill_directory() if allocation.spills else None):
            # Spark answers barrier calls only once a second, so the rendezvous overlaps with receiving the rows.
            with ThreadPoolExecutor(1) as pool:
                rendezvous = pool.submit(_run_rendezvous, allocation)
                table = spill.store_batches(batches)
            with _open_communicator(allocation, rendezvous.result()) as communicator:
                table = input_schema.empty_table() if table is None else table.rename_columns(input_names)
                output, result = function(table, communicator)
        if output is not None:
            for batch in output.to_batches(_BATCH_ROWS):
                yield _pad_with_nulls(dict(zip(output.column_names, batch.columns, strict=True)), output_schema)
        if communicator.rank == 0:
            for index, chunk in split_into_chunks(serialization.to_bytes(result)):
                columns = {_CHUNK_INDEX: pa.array([index]), _CHUNK_CONTENT: pa.array([chunk])}
                yield _pad_with_nulls(columns, output_schema)

    # A barrier stage must follow a shuffle, so `coalesce` serves only a single worker.
    partitioned = df.coalesce(1) if partition_key is None else df.repartition(allocation.workers, partition_key)
    return ArrowMapPlan(partitioned, run_task, spark_schema, barrier=allocation.workers > 1)


def select_rows(output: DataFrame) -> DataFrame:
    """Return the rows that the workers of `run_on_workers` returned."""
    return output.where(F.col(_CHUNK_INDEX).isNull()).drop(_CHUNK_INDEX, _CHUNK_CONTENT)


def collect_result(output: LazyTable) -> Any:
    """Return the result that worker 0 of `run_on_workers` returned."""
    chunks = to_dataframe(output).where(F.col(_CHUNK_INDEX).isNotNull()).select(_CHUNK_INDEX, _CHUNK_CONTENT)
    return serialization.from_bytes(join_chunks(chunks.collect()))


def _get_spill_directory() -> str:
    return os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or tempfile.gettempdir()


def _pad_with_nulls(columns: dict[str, pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    row_count = len(next(iter(columns.values())))
    arrays = [
        columns[field.name].cast(field.type) if field.name in columns else pa.nulls(row_count, field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


@dataclass(frozen=True)
class _RendezvousInfo:
    """`tracker_arguments` holds the tracker's address. Only worker 0 has the `tracker` itself."""

    rank: int
    host: str
    tracker_arguments: dict[str, Any]
    tracker: "RabitTracker | None"


def _run_rendezvous(allocation: WorkerAllocation) -> _RendezvousInfo | None:
    """Start XGBoost's tracker on worker 0, and send its address to all workers. A single worker needs none."""
    if allocation.workers == 1:
        return None
    from xgboost.tracker import RabitTracker

    context = BarrierTaskContext.get()
    rank = context.partitionId()
    host = "127.0.0.1" if allocation.is_on_one_machine else _resolve_host_address(context)
    tracker = None
    if rank == 0:
        # No timeout: receiving the rows may take long, and Spark ends every task if one fails.
        tracker = RabitTracker(allocation.workers, host, sortby="task")
        tracker.start()
    messages = context.allGather(json.dumps(tracker.worker_args() if tracker else None))
    return _RendezvousInfo(rank, host, json.loads(messages[0]), tracker)


def _resolve_host_address(context: BarrierTaskContext) -> str:
    host = os.environ.get("SPARK_LOCAL_IP")
    if not host:
        host = context.getTaskInfos()[context.partitionId()].address.rsplit(":", 1)[0]
    return socket.gethostbyname(host)


@contextmanager
def _open_communicator(allocation: WorkerAllocation, rendezvous: _RendezvousInfo | None) -> Iterator[Communicator]:
    context = TaskContext.get()
    threads = allocation.threads or (context.cpus() if context else 1)
    if rendezvous is None:
        yield Communicator(size=1, rank=0, threads=threads)
        return
    from xgboost import collective, config_context

    with config_context(verbosity=0):
        # The tracker sorts task ids as strings.
        collective.init(**rendezvous.tracker_arguments, dmlc_task_id=f"{rendezvous.rank:06d}")
        # No `finally`: after a failure, others may be in a collective call, so `finalize` would hang.
        # Spark ends the process instead.
        yield Communicator(allocation.workers, rendezvous.rank, threads, rendezvous.host)
        collective.finalize()
    if rendezvous.tracker:
        rendezvous.tracker.wait_for(_TRACKER_SHUTDOWN_SECONDS)
