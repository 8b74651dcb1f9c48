"""Forks, full disks and Ctrl-C."""

import errno
import os
import signal
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from processes import FAST_OPTIONS, build_environment, run_command, start_process, wait_until

from leaffold import LeaffoldError, cli
from leaffold.demo import products
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.storage import Location
from leaffold.spark.cluster import session
from leaffold.spark.cluster.failures import translate_spark_errors
from leaffold.spark.execution.arrow_map import ArrowMapPlan
from leaffold.spark.io.writer import write_parquet

FIXTURES = Path(__file__).parent / "fixtures/format-1"
PREDICT = ["predict", "--model", f"{FIXTURES}/binary/model", "--data", f"{FIXTURES}/rows.parquet"]
FORKING_PROGRAM = """
import os, signal, sys
import pandas as pd
import leaffold
model = leaffold.load(sys.argv[1])
rows = pd.read_parquet(sys.argv[2])
def score():
    return [str(getattr(model, method)(rows).to_dict()) for method in sys.argv[3:]]
expected = score()
if not (pid := os.fork()):
    signal.alarm(120)
    os._exit(int(score() != expected))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
# The job's only task creates the file in argv[1], and then waits.
BLOCKING_PROGRAM = """
import pathlib, signal, sys, time
from leaffold import cli
from leaffold.pipeline import local_predict
from leaffold.spark.io import reader
signal.signal(signal.SIGINT, signal.default_int_handler)
marker = sys.argv[1]
def block(batches):
    pathlib.Path(marker).touch()
    time.sleep(600)
    yield from batches
def patch_reader(name):
    read_original = getattr(reader, name)
    def read_blocking(*args, **kwargs):
        result = read_original(*args, **kwargs)
        if isinstance(result, tuple):
            return result[0].mapInArrow(block, result[0].schema), result[1]
        return result.mapInArrow(block, result.schema)
    setattr(reader, name, read_blocking)
patch_reader("read_training_table" if sys.argv[2] == "fit" else "read_table")
assert callable(local_predict.can_score_locally)
local_predict.can_score_locally = lambda table: False
cli.main(sys.argv[2:])
"""


def create_raiser(error):
    def raise_error(*args, **kwargs):
        raise error

    return raise_error


def create_disk_full_error():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "name",
    [
        "binary",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("blend", "catboost", "language_float32", "language_finetune", "language_int8")
        ),
    ],
)
def test_forked_child_scores_like_its_parent(name):
    for module in {"catboost": ["catboost"], "language": ["onnxruntime", "transformers"]}.get(name.split("_")[0], []):
        pytest.importorskip(module)
    rows_file = FIXTURES / ("rows.parquet" if name == "binary" else f"{name}/rows.parquet")
    methods = ["predict", "transform"] if name == "blend" else ["predict", "transform", "explain"]
    command = [sys.executable, "-c", FORKING_PROGRAM, FIXTURES / name / "model", rows_file, *methods]
    run_command(command, env=build_environment(OMP_NUM_THREADS=2))


@pytest.mark.parametrize(
    ("error", "expected"),
    [(create_disk_full_error(), "^Error: Cannot write .*scores: No space"), (KeyboardInterrupt(), "^130$")],
)
def test_failed_predict_without_spark_exits_cleanly(tmp_path, monkeypatch, error, expected):
    monkeypatch.setattr(session, "has_external_session", lambda: False)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", create_raiser(error))
    with pytest.raises(SystemExit, match=expected):
        cli.main([*PREDICT, "--out", str(tmp_path / "scores")])
    assert list(tmp_path.iterdir()) == []


def test_error_raised_while_handling_an_interrupt_exits_as_the_interrupt(monkeypatch):
    error = RuntimeError("reentrant call")
    monkeypatch.setattr(cli, "run", create_raiser(error))
    with pytest.raises(RuntimeError):
        cli.main([])
    error.__context__ = KeyboardInterrupt()
    with pytest.raises(SystemExit, match=r"^130$"):
        cli.main([])


@pytest.mark.parametrize("writer", ["jvm", "python"])
def test_full_disk_in_a_spark_write_names_the_output(spark, tmp_path, writer):
    error = create_disk_full_error()

    def fail(batches):
        raise error
        yield

    plan = ArrowMapPlan(spark.range(1), fail, spark.range(1).schema)
    with (
        pytest.raises(LeaffoldError, match=r"^Cannot write .*scores.*: No space left on device"),
        OutputDirectory(Location.parse(tmp_path / "scores"), overwrite=False).stage_replacement() as directory,
    ):
        write_parquet(plan.to_dataframe() if writer == "jvm" else plan, directory)
    assert list(tmp_path.iterdir()) == []


def test_full_disk_in_another_spark_job_is_one_line(spark):
    with (
        pytest.raises(LeaffoldError, match=r"^Spark cannot write: No space left on device\."),
        translate_spark_errors(),
    ):
        spark.sql("SELECT raise_error('java.io.IOException: No space left on device')").collect()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "predict"])
def test_interrupted_spark_job_exits_without_a_traceback(tmp_path, command):
    products(100).to_parquet(tmp_path / "rows.parquet")
    fit = ["fit", "--data", tmp_path / "rows.parquet", "--label", "clicked", *FAST_OPTIONS]
    arguments = [*(fit if command == "fit" else PREDICT), "--out", tmp_path / "out"]
    with start_process([sys.executable, "-c", BLOCKING_PROGRAM, tmp_path / "marker", *arguments]) as process:
        wait_until(lambda: (tmp_path / "marker").exists() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=240)[0]
    assert "Traceback" not in output
    assert process.returncode == 130
    assert not (tmp_path / "out").exists()
