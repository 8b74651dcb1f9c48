"""The cluster's task slots and memory, and the number of workers that each stage gets."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import SparkSession

from leaffold.core.runtime.resources import get_memory_bytes
from leaffold.errors import LeaffoldError
from leaffold.log import log
from leaffold.spark.cluster.platform import count_cluster_cores, is_local_master
from leaffold.spark.cluster.probe import find_barrier_error, validate_workers
from leaffold.spark.cluster.settings import LOCAL_MASTER, get_setting, parse_mebibytes
from leaffold.spark.cluster.timeouts import (
    count_live_slots,
    create_executors_lost_error,
    get_executor_timeout,
    uses_dynamic_allocation,
)

# Heuristic memory use outside the JVM heap. A byte of text yields about two n-grams, of eight bytes each.
_BYTES_PER_TEXT_BYTE = 16
_BYTES_PER_CELL = 30
_BYTES_PER_ROW = 300
# The part of _BYTES_PER_CELL that cannot spill to disk: XGBoost's internal copies.
_RESIDENT_BYTES_PER_CELL = 4
# The estimate is rough and spilling is cheap while memory is free, so spilling starts at this fraction of the memory.
_SPILL_THRESHOLD = 0.5
# Because the estimate is rough, a fit is rejected only if it exceeds the memory by this factor.
_MAX_OVERCOMMIT_FACTOR = 3
_ADD_MEMORY_HINT = "use larger or more machines (on YARN and Kubernetes, raise spark.executor.memoryOverhead)"


@dataclass(frozen=True)
class WorkerAllocation:
    """The resources of one stage.

    Attributes:
        workers: The number of tasks that train together.
        threads: Threads per worker, set only if one machine runs them all. None means `spark.task.cpus`.
        spills: Whether workers keep their large arrays in memory-mapped files.
    """

    workers: int
    threads: int | None = None
    spills: bool = False

    @property
    def is_on_one_machine(self) -> bool:
        return self.threads is not None


@dataclass
class Cluster:
    """The resources of a Spark session, and the memory that the current table needs.

    Attributes:
        slots: The number of tasks that can run concurrently.
        local_cores: The core count if one machine runs every task, so that idle slots can serve as threads.
        machines: The number of machines or, on YARN, of executor containers.
        memory: The bytes available to the workers of one machine.
        required_bytes: The estimated memory use of all workers together.
        min_resident_bytes: The part of `required_bytes` that cannot spill to disk.
    """

    spark: SparkSession
    slots: int
    local_cores: int | None
    machines: int
    memory: float
    required_bytes: float = 0
    min_resident_bytes: float = 0
    # The size of the largest barrier stage that was tried, and the reason why barrier stages cannot run, if any.
    _verified_workers: int = 1
    _barrier_error: str | None = None

    @classmethod
    def from_session(cls, spark: SparkSession, extra_packages: Sequence[str] = ()) -> "Cluster":
        """Measure the cluster, and validate the workers' Python and packages. A local master needs no Spark job."""
        slots = _count_slots(spark)
        task_cpus = _get_task_cpus(spark)
        if is_local_master(spark):
            return cls(spark, slots, local_cores=slots * task_cpus, machines=1, memory=get_memory_bytes())

        probed_slots = max(1, slots)
        memory_by_host = validate_workers(spark, probed_slots, extra_packages)
        slots = max(1, _count_slots(spark))
        if slots > probed_slots:  # More executors started during the probe.
            memory_by_host = validate_workers(spark, slots, extra_packages)
        host_memory = min(memory_by_host.values())

        master = get_setting(spark, "spark.master")
        if LOCAL_MASTER.fullmatch(master):  # A Spark Connect server with a local master.
            return cls(spark, slots, local_cores=slots * task_cpus, machines=1, memory=host_memory)
        if master == "yarn":
            executor_cores = int(get_setting(spark, "spark.executor.cores") or 1)
            executor_count = math.ceil(slots * task_cpus / executor_cores)
            return cls(spark, slots, local_cores=None, machines=executor_count, memory=_get_yarn_memory_bytes(spark))
        return cls(spark, slots, local_cores=None, machines=len(memory_by_host), memory=host_memory)

    def estimate_memory(self, row_count: int, column_count: int, text_bytes: int) -> None:
        """Record the memory that a table needs, and warn or raise if the cluster has too little."""
        tabular_bytes = row_count * (column_count * _BYTES_PER_CELL + _BYTES_PER_ROW)
        self.required_bytes = text_bytes * _BYTES_PER_TEXT_BYTE + tabular_bytes
        self.min_resident_bytes = row_count * (column_count * _RESIDENT_BYTES_PER_CELL + _BYTES_PER_ROW)
        if configured_mebibytes := parse_mebibytes(get_setting(self.spark, "spark.leaffold.memory")):
            self.memory = configured_mebibytes * 2**20
        if self._is_dynamic():
            self._barrier_error = "Barrier stages cannot run while spark.dynamicAllocation.enabled is true"
        self._validate_memory(self.machines, f"Fit on fewer rows, or {_ADD_MEMORY_HINT}")

    def allocate_workers(self, requested_workers: int | None, useful_workers: float) -> WorkerAllocation:
        """Allocate `requested_workers` or, if it is None, `useful_workers` limited by the slots.

        Where barrier stages cannot run, this falls back to one worker, provided that the data fits in its memory.
        """
        if self.local_cores is None:
            self.slots = max(self.slots, _count_slots(self.spark))
        worker_count = requested_workers or self._choose_worker_count(useful_workers)
        if worker_count > 1 and not self._barrier_error:
            self._wait_for_slots(worker_count)
            self._probe_barrier(worker_count)
        if worker_count > 1 and self._barrier_error:
            self._validate_single_worker_fallback()
            worker_count = 1
        if worker_count < self.machines and self.min_resident_bytes <= self.memory * self.machines:
            self._validate_memory(worker_count, "Raise workers")
        threads = self.local_cores // worker_count if self.local_cores else None
        spills = self.required_bytes > _SPILL_THRESHOLD * self.memory * min(worker_count, self.machines)
        return WorkerAllocation(worker_count, threads, spills)

    def _choose_worker_count(self, useful_workers: float) -> int:
        worker_count = max(1, math.ceil(useful_workers))
        # Workers on one machine share its memory, so more workers add memory only on several machines.
        if self.machines > 1 and self.required_bytes > self.memory / 2:
            worker_count = max(worker_count, self.slots)
        return worker_count if self._barrier_error else min(worker_count, self.slots)

    def _is_dynamic(self) -> bool:
        return self.local_cores is None and uses_dynamic_allocation(self.spark)

    def _wait_for_slots(self, worker_count: int) -> None:
        """Wait for executors that are starting or being replaced. Using fewer workers would change the model."""
        deadline = time.monotonic() + get_executor_timeout(self.spark)
        live_slots = self.slots
        if self.local_cores is None:
            while (live_slots := _count_slots(self.spark)) < worker_count and time.monotonic() < deadline:
                time.sleep(1)
        if live_slots < worker_count <= self.slots:
            raise create_executors_lost_error(self.spark)
        if live_slots < worker_count:
            raise LeaffoldError(
                f"workers is {worker_count}, but the cluster has {live_slots} task slots. Lower it, or add cores."
            )

    def _probe_barrier(self, worker_count: int) -> None:
        if worker_count > self._verified_workers and not is_local_master(self.spark):
            self._barrier_error = find_barrier_error(self.spark, worker_count)
            self._verified_workers = worker_count

    def _validate_single_worker_fallback(self) -> None:
        if self.min_resident_bytes > self.memory:
            raise LeaffoldError(
                f"{self._barrier_error}, and the data needs about {_format_bytes(self.min_resident_bytes)}, more than "
                f"the {_format_bytes(self.memory)} of one worker. Change that, or {_ADD_MEMORY_HINT}."
            )
        log.warning(f"{self._barrier_error}, so this stage runs on one worker.")

    def _validate_memory(self, machine_count: int, remedy: str) -> None:
        available_bytes = self.memory * machine_count
        message = (
            f"Even with most of it on disk, the data needs about {_format_bytes(self.min_resident_bytes)} of memory, "
            f"and the workers have {_format_bytes(available_bytes)}. {remedy}."
        )
        # With dynamic allocation, more machines may still start.
        if self.min_resident_bytes > _MAX_OVERCOMMIT_FACTOR * available_bytes and not self._is_dynamic():
            raise LeaffoldError(message)
        if self.min_resident_bytes > available_bytes:
            log.warning(message)


def _get_task_cpus(spark: SparkSession) -> int:
    return int(get_setting(spark, "spark.task.cpus") or 1)


def _count_slots(spark: SparkSession) -> int:
    if (slots := count_live_slots(spark)) is not None:
        return slots
    return max(1, count_cluster_cores(spark) // _get_task_cpus(spark))


def _get_yarn_memory_bytes(spark: SparkSession) -> float:
    """Return the memory for Python in one container, which YARN enforces. Half of the JVM heap is assumed unused."""
    heap = parse_mebibytes(get_setting(spark, "spark.executor.memory") or "1g")
    overhead_factor = float(get_setting(spark, "spark.executor.memoryOverheadFactor") or 0.1)
    overhead = parse_mebibytes(get_setting(spark, "spark.executor.memoryOverhead")) or max(384, heap * overhead_factor)
    python_memory = parse_mebibytes(get_setting(spark, "spark.executor.pyspark.memory"))
    return (heap / 2 + overhead + python_memory) * 2**20


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.1f} GiB"
