"""Seconds to fit and to score, for each feature and shape of table, through each interface.

    python benchmarks/features.py [--rows 2000] [--interfaces command,pandas] [--cases "plain;csv"]

`command` and `spark-submit` include Spark's start-up. `connect` is the command against a running server on 127.0.0.1,
and `spark` and `pandas` are Python calls in a running session. Every fit writes the report.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyspark
from harness import REPOSITORY, create_list_type, create_parser, silence_progress_log
from processes import LEAFFOLD, measure_command
from shapes import generate_table

import leaffold
from leaffold.spark.cluster.session import get_session

INTERFACES = "command", "spark-submit", "connect", "spark", "pandas"
_WARM_UP_ROW_COUNT = 200


@dataclass
class Case:
    """`shape` has the arguments of `generate_table`, and `settings` the config keys."""

    shape: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    is_csv: bool = False
    explain: bool = False


CASES = {
    "plain": Case(),
    "csv": Case(is_csv=True),
    "explanations": Case(explain=True),
    "time folds": Case(settings={"time": "day"}),
    "cross-validation": Case(settings={"booster": {"max_depth": [2, 4, 6], "learning_rate": [0.05, 0.1]}}),
    **{
        f"{library} leaves": Case(settings={"leaves": {"blocks": [{"library": library}]}})
        for library in ("xgboost", "lightgbm", "catboost")
    },
    **{
        f"{kind} head": Case(settings={"head": {"kind": kind}})
        for kind in ("linear", "leafnet", "boosted_leafnet", "blend")
    },
    "5 classes": Case(shape={"class_count": 5}, settings={"task": "multiclass"}),
    "50 classes": Case(shape={"class_count": 50}, settings={"task": "multiclass"}),
    "1,000 words": Case(shape={"word_count": 1000}),
    "30 texts": Case(shape={"text_count": 30}),
    "500 numbers": Case(shape={"number_count": 500}),
    "Chinese": Case(shape={"script": "chinese"}),
    "Cyrillic": Case(shape={"script": "cyrillic"}),
}


@dataclass
class Job:
    """A case whose table and config are written to `directory`, which also gets the outputs."""

    case: Case
    directory: Path

    @property
    def data_path(self) -> Path:
        return self.directory / ("rows.csv" if self.case.is_csv else "rows.parquet")

    @property
    def config_path(self) -> Path:
        return self.directory / "conf.json"


class Timing(NamedTuple):
    """In seconds, or None where the interface does not support the case."""

    fit: float | None
    score: float | None


def time_subprocesses(job: Job, *, use_spark_submit: bool = False, **variables: str) -> Timing:
    def run_command(name: str, *arguments: str | Path) -> float:
        command = (REPOSITORY / "spark-submit.sh", f"jobs/{name}.py") if use_spark_submit else (LEAFFOLD, name)
        return measure_command(*command, "--data", job.data_path, *arguments, **variables).seconds

    fit_seconds = run_command("fit", "--conf", job.config_path, "--out", job.directory / "fit")
    predict_arguments = ["--model", job.directory / "fit/model", "--out", job.directory / "scores"]
    if job.case.explain:
        predict_arguments.append("--explain")
    return Timing(fit_seconds, run_command("predict", *predict_arguments))


def time_python_calls(job: Job, *, use_spark_frame: bool) -> Timing:
    if job.case.is_csv:  # In Python, the caller reads the file.
        return Timing(None, None)
    df = get_session().read.parquet(str(job.data_path)) if use_spark_frame else pd.read_parquet(job.data_path)
    start = time.perf_counter()
    model = leaffold.fit(df, conf=job.config_path, out=job.directory / "fit")
    fit_end = time.perf_counter()
    scores = model.explain(df) if job.case.explain else model.predict(df)
    if use_spark_frame:
        scores.write.parquet(str(job.directory / "scores"))
    return Timing(fit_end - start, time.perf_counter() - fit_end)


@contextmanager
def run_connect_server(directory: Path) -> Iterator[str]:
    """Yield the URL of a Spark Connect server on 127.0.0.1 that has already run one fit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    spark_home = Path(pyspark.__file__).parent
    command = [spark_home / "bin/spark-submit", "--master", "local[*]", "--driver-memory", "4g"]
    for setting in ("connect.grpc.binding.address=127.0.0.1", f"connect.grpc.binding.port={port}", "ui.enabled=false"):
        command += ["--conf", f"spark.{setting}"]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    variables = {"SPARK_HOME": str(spark_home), "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            url = f"sc://127.0.0.1:{port}"
            data_path = directory / "warm_up.parquet"
            generate_table(_WARM_UP_ROW_COUNT).to_parquet(data_path)
            # The client retries until the server listens.
            arguments = ["--data", data_path, "--label", "label", "--out", directory / "warm_up"]
            measure_command(LEAFFOLD, "fit", *arguments, SPARK_REMOTE=url)
            yield url
        finally:
            server.terminate()


@contextmanager
def open_interface(name: str) -> Iterator[Callable[[Job], Timing]]:
    """Yield the function that times a job through one of `INTERFACES`."""
    if name in ("spark", "pandas"):
        leaffold.fit(generate_table(_WARM_UP_ROW_COUNT), "label")
        yield partial(time_python_calls, use_spark_frame=name == "spark")
    elif name == "connect":
        with tempfile.TemporaryDirectory() as directory, run_connect_server(Path(directory)) as url:
            yield partial(time_subprocesses, SPARK_REMOTE=url)
    else:
        yield partial(time_subprocesses, use_spark_submit=name == "spark-submit")


@contextmanager
def create_job(case: Case, row_count: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as directory:
        job = Job(case, Path(directory))
        table = generate_table(row_count, **case.shape)
        write_table = table.to_csv if case.is_csv else table.to_parquet
        write_table(job.data_path, index=False)
        job.config_path.write_text(json.dumps({"label": "label", "task": "binary"} | case.settings))
        yield job


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--interfaces", type=create_list_type(INTERFACES), default=INTERFACES)
    parser.add_argument("--cases", type=create_list_type(CASES, ";"), default=list(CASES), help="separated by ;")
    options = parser.parse_args()
    silence_progress_log()
    timings = {}
    for interface in options.interfaces:
        with open_interface(interface) as time_job:
            for name in options.cases:
                with create_job(CASES[name], options.rows) as job:
                    timing = time_job(job)
                print(interface, name, timing.fit, timing.score, flush=True)
                timings[name, interface] = timing._asdict()
    table = pd.DataFrame(timings, dtype=float).T.unstack().loc[options.cases]
    print(table.round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
