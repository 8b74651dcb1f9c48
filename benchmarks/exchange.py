"""What each worker sends to the others in a fit, for several executor counts on this machine. Linux only.

    python benchmarks/exchange.py [TASK_DIR] [--executors 2,4,8] [--conf FILE] [--rows N]

Bytes are the kernel's count for the worker's sockets, so they include XGBoost's own traffic. Rounds are leaffold's
collective calls; XGBoost adds about one per tree level. Each figure is the maximum over the workers.
"""

import argparse
import json
import os
import socket
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyspark
from harness import SMALL_TASK_ROW_COUNT, BenchmarkTask, create_parser, open_task, silence_progress_log
from processes import measure_command
from pyspark.sql import DataFrame

import leaffold
from leaffold.core.features.linear import LinearScores
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.stages.text import TextStageResult
from leaffold.pipeline import head_stage, text_stage
from leaffold.spark.cluster.session import create_local_session
from leaffold.spark.execution.arrow_map import ArrowMapPlan
from leaffold.spark.execution.barrier import WorkerFunction, run_on_workers

# The struct format of `tcpi_bytes_acked` in Linux's tcp_info.
_BYTES_ACKED_FORMAT = "120xQ"


def count_bytes_sent() -> int:
    """Return the acknowledged bytes of this process's open TCP sockets."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
            tcp_info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, struct.calcsize(_BYTES_ACKED_FORMAT))
            total += struct.unpack(_BYTES_ACKED_FORMAT, tcp_info)[0]
    return total


@contextmanager
def count_collective_calls() -> Iterator[Counter[str]]:
    # Imported on the worker, so that the patch applies to the worker's module.
    from xgboost import collective

    call_counts: Counter[str] = Counter()

    def wrap_collective(name: str) -> Callable[..., Any]:
        function = getattr(collective, name)

        def count_and_call(*arguments: Any) -> Any:
            call_counts[name] += 1
            return function(*arguments)

        return count_and_call

    with patch.multiple(collective, allreduce=wrap_collective("allreduce"), broadcast=wrap_collective("broadcast")):
        yield call_counts


def count_term_passes(result: TextStageResult) -> int:
    """Return the sum over the linear models of their terms times their solver passes."""
    model_metrics = list(result.metrics["text_models"].values())
    if "joint_model" in result.metrics:
        model_metrics.append(result.metrics["joint_model"])
    scores = next(generator for generator in result.featurizer.generators if isinstance(generator, LinearScores))
    total = 0
    for model, metrics in zip(scores.models, model_metrics, strict=True):
        term_count = sum(block.shape[1] for block in model.weights)
        total += term_count * metrics["passes"]
    return total


def instrument_stage(stage: str, output_directory: Path) -> Callable[..., ArrowMapPlan]:
    """Return a replacement for `run_on_workers`, whose workers each write their traffic to `output_directory`."""

    def run_instrumented(df: DataFrame, work: WorkerFunction, *arguments: Any, **keywords: Any) -> ArrowMapPlan:
        def measure_work(table: pa.Table, communicator: Communicator) -> tuple[pa.Table | None, Any]:
            bytes_before = count_bytes_sent()
            with count_collective_calls() as call_counts:
                output_table, result = work(table, communicator)
            traffic = {"stage": stage, "MB": (count_bytes_sent() - bytes_before) / 1e6, "rounds": call_counts.total()}
            if stage == "text":
                traffic["million terms x passes"] = count_term_passes(result) / 1e6
            (output_directory / f"{stage}{communicator.rank}.json").write_text(json.dumps(traffic))
            return output_table, result

        return run_on_workers(df, measure_work, *arguments, **keywords)

    return run_instrumented


def measure_traffic(
    task: BenchmarkTask, executor_count: int, config_path: Path, max_rows: int | None, directory: Path
) -> pd.DataFrame:
    """Fit on a local cluster, with `directory` for its files. Return each stage's maximum over the workers."""
    # A local cluster writes its executors' logs under SPARK_HOME.
    for name in ("bin", "jars", "python"):
        (directory / name).symlink_to(Path(pyspark.__file__).parent / name)
    os.environ["SPARK_HOME"] = str(directory)
    spark = create_local_session(f"local-cluster[{executor_count},1,1024]", **{"spark.leaffold.patience": "200"})
    df = spark.read.parquet(str(task.train_path))
    if max_rows:
        df = df.sample(min(1.0, max_rows / df.count()), seed=0)
    with (
        patch.object(text_stage, "run_on_workers", instrument_stage("text", directory)),
        patch.object(head_stage, "run_on_workers", instrument_stage("head", directory)),
    ):
        leaffold.fit(df, conf=config_path, workers=executor_count)
    traffic = pd.DataFrame([json.loads(path.read_text()) for path in directory.glob("*.json")])
    return traffic.groupby("stage").max()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("task", type=Path, nargs="?", metavar="TASK_DIR")
    parser.add_argument("--executors", default="2,4,8")
    parser.add_argument("--conf", type=Path, help="instead of the task's task.json")
    parser.add_argument("--rows", type=int, help="fit on about this many rows")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    silence_progress_log()
    with open_task(options.task, options.rows or SMALL_TASK_ROW_COUNT) as task:
        config_path = options.conf or task.config_path
        if options.in_process:
            with tempfile.TemporaryDirectory() as directory:
                traffic = measure_traffic(task, int(options.executors), config_path, options.rows, Path(directory))
            print(traffic.round(1).to_json())
            return
        # A process can hold only one Spark context, so each executor count gets a subprocess.
        command = [sys.executable, __file__, task.directory, "--in-process", "--conf", config_path]
        if options.rows:
            command += ["--rows", str(options.rows)]
        for executor_count in options.executors.split(","):
            measurement = measure_command(*command, "--executors", executor_count)
            print(executor_count, measurement.stdout.strip(), flush=True)


if __name__ == "__main__":
    main()
