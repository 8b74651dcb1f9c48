"""Running a long computation as a series of Spark jobs.

Under Spark Connect, a task cannot report to the driver before its job ends. Between jobs, the driver can save a
checkpoint and log the remaining time.
"""

import datetime
import time
from collections.abc import Callable

from pyspark import TaskContext

from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.networks import TorchNetwork
from leaffold.core.transformers.transformer import Transformer
from leaffold.log import log
from leaffold.spark.execution.broadcast import Broadcast

# A chunk takes a third of the elapsed time, within these bounds. That needs few jobs, and a crash loses little work.
_MIN_CHUNK_SECONDS = 20
_MAX_CHUNK_SECONDS = 600


def run_in_chunks(
    description: str, run_chunk: Callable[[float, float], float], min_chunk_size: float, initial_progress: float = 0
) -> None:
    """Call `run_chunk` on consecutive intervals from `initial_progress` to 1, and log the progress.

    Args:
        description: The name of the computation in the log.
        run_chunk: Takes the start and end as fractions of the computation. Returns its seconds, without start-up time.
        min_chunk_size: The fraction in the first chunk, which should be about one batch per task.
        initial_progress: The fraction that an earlier run completed.
    """
    start_time = time.monotonic()
    progress = initial_progress
    chunk_size = min_chunk_size
    compute_seconds = 0.0
    while progress < 1:
        end = 1.0 if progress + 1.5 * chunk_size >= 1 else progress + chunk_size
        compute_seconds += run_chunk(progress, end)
        progress = end
        estimated_total_seconds = compute_seconds / (progress - initial_progress)
        if progress < 1:
            remaining_time = datetime.timedelta(seconds=round(estimated_total_seconds * (1 - progress)))
            log.info(f"  {description}: {progress:.1%} done, about {remaining_time} left")
        if estimated_total_seconds:
            elapsed_seconds = time.monotonic() - start_time
            chunk_seconds = min(max(elapsed_seconds / 3, _MIN_CHUNK_SECONDS), _MAX_CHUNK_SECONDS)
            chunk_size = max(min_chunk_size, chunk_seconds / estimated_total_seconds)
        else:
            chunk_size *= 2


def load_on_worker(broadcast: Broadcast) -> Transformer:
    """Return the transformer, warmed up, on the task's GPU. If Spark assigned none, GPUs are used round-robin."""
    transformer = broadcast.get()
    task = TaskContext.get()
    if isinstance(transformer.network, TorchNetwork) and task:
        cuda = import_library("torch").cuda
        if cuda.is_available():
            assigned_gpus = task.resources().get("gpu")
            device_index = int(assigned_gpus.addresses[0]) if assigned_gpus else task.partitionId()
            cuda.set_device(device_index % cuda.device_count())
            transformer.network.module.to("cuda")
    transformer.encode([""])
    return transformer
