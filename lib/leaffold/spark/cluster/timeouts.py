"""Timeouts for Spark jobs. Spark itself waits indefinitely for lost executors and for busy task slots."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from leaffold.errors import LeaffoldError
from leaffold.spark.cluster.platform import is_connect, is_local_master
from leaffold.spark.cluster.private_api import get_max_concurrent_tasks
from leaffold.spark.cluster.settings import get_setting

TIMEOUT_SETTING = "spark.leaffold.patience"
RERUN_HINT = "Run it again: with an output directory, the stages that finished are skipped."
_DEFAULT_TIMEOUT_SECONDS = 40
_POLL_SECONDS = 1


def get_executor_timeout(spark: SparkSession) -> float:
    """Return the seconds to wait for executors or free slots."""
    value = get_setting(spark, TIMEOUT_SETTING) or str(_DEFAULT_TIMEOUT_SECONDS)
    seconds = value.removesuffix("s")
    if not seconds.isdigit():
        raise LeaffoldError(f"{TIMEOUT_SETTING} must be a number of seconds, not {value!r}.")
    return int(seconds)


def uses_dynamic_allocation(spark: SparkSession) -> bool:
    return get_setting(spark, "spark.dynamicAllocation.enabled").lower() == "true"


def count_live_slots(spark: SparkSession) -> int | None:
    """Return the task slots of the running executors, or None over Spark Connect, which does not expose them."""
    return None if is_connect(spark) else get_max_concurrent_tasks(spark.sparkContext)


def create_executors_lost_error(spark: SparkSession) -> LeaffoldError:
    return LeaffoldError(
        f"Executors were lost, and none replaced them in {get_executor_timeout(spark)} s ({TIMEOUT_SETTING}). "
        f"{RERUN_HINT}"
    )


@contextmanager
def cancel_on_stall(spark: SparkSession | None) -> Iterator[None]:
    """Cancel this thread's jobs if executors are missing and no task has run for the executor timeout."""
    if spark is None or is_connect(spark) or is_local_master(spark) or uses_dynamic_allocation(spark):
        yield
        return
    detector = _StallDetector(spark)
    with cancel_when(spark, detector.has_stalled, detector.create_error):
        yield


@contextmanager
def cancel_when(
    spark: SparkSession, should_cancel: Callable[[], bool], create_error: Callable[[], Exception]
) -> Iterator[None]:
    """Poll `should_cancel`. When it returns True, cancel this thread's jobs and raise `create_error()`."""
    if is_connect(spark):
        add_tag = spark.addTag
        remove_tag = spark.removeTag
        cancel_jobs: Callable[[str], object] = spark.interruptTag
    else:
        add_tag = spark.sparkContext.addJobTag
        remove_tag = spark.sparkContext.removeJobTag
        cancel_jobs = spark.sparkContext.cancelJobsWithTag
    tag = f"leaffold-{uuid.uuid4().hex}"
    finished = threading.Event()
    cancelled = threading.Event()

    def poll_until_finished() -> None:
        while not finished.wait(_POLL_SECONDS):
            if should_cancel():
                cancelled.set()
                cancel_jobs(tag)

    add_tag(tag)
    watchdog = threading.Thread(target=poll_until_finished, daemon=True)
    watchdog.start()
    try:
        yield
    except Exception:
        if cancelled.is_set():
            raise create_error() from None
        raise
    finally:
        finished.set()
        watchdog.join()
        remove_tag(tag)


class _StallDetector:
    def __init__(self, spark: SparkSession):
        self.spark = spark
        self.timeout = get_executor_timeout(spark)
        self.status_tracker = spark.sparkContext.statusTracker()
        self.peak_slots = 0
        self.last_progress_time = time.monotonic()

    def has_stalled(self) -> bool:
        live_slots = count_live_slots(self.spark) or 0
        self.peak_slots = max(self.peak_slots, live_slots)
        has_all_executors = 0 < live_slots == self.peak_slots
        if has_all_executors or not self._are_stages_waiting():
            self.last_progress_time = time.monotonic()
        return time.monotonic() - self.last_progress_time > self.timeout

    def create_error(self) -> LeaffoldError:
        if self.peak_slots:
            return create_executors_lost_error(self.spark)
        return LeaffoldError(
            f"No executor started in {self.timeout} s ({TIMEOUT_SETTING}). The cluster has no free cores, "
            "or none of its machines has spark.executor.memory and spark.executor.cores to spare."
        )

    def _are_stages_waiting(self) -> bool:
        """Return True if some stage is active and no task is running."""
        stages = map(self.status_tracker.getStageInfo, self.status_tracker.getActiveStageIds())
        active_task_counts = [stage.numActiveTasks for stage in stages if stage]
        return bool(active_task_counts) and not any(active_task_counts)
