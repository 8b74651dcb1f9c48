"""Drivers and servers in subprocesses, all on 127.0.0.1. A process can have only one Spark session."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pyspark

ROOT = Path(__file__).parents[1]
TWO_EXECUTORS = "local-cluster[2,1,1024]"
# The smallest settings that still exercise every stage.
FAST_SETTINGS = {
    "text_model.hash_bits": 12,
    "booster.n_estimators": 20,
    "leaves.blocks": [{"library": "xgboost", "trees": 5}],
}
FAST_OPTIONS = ["--set", *(f"{key}={value}" for key, value in FAST_SETTINGS.items())]
# These JVMs are too short-lived to gain from the optimising compiler.
FAST_JVM_START = "-XX:TieredStopAtLevel=1"


def build_environment(**overrides):
    """Return os.environ with `overrides`, and without the variables of this process's Spark session."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK_", "SPARK_"))}
    return inherited | {key: str(value) for key, value in overrides.items()}


def create_spark_home(directory):
    """A local cluster writes its executors' logs under SPARK_HOME."""
    home = directory / "spark"
    home.mkdir(exist_ok=True)
    for name in {"bin", "jars", "python"} - set(os.listdir(home)):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    return home


def build_submit_command(*arguments):
    """./spark-submit.sh, with this Python in place of the one in .venv."""
    options = ["--driver-java-options", FAST_JVM_START, "--conf", f"spark.executor.extraJavaOptions={FAST_JVM_START}"]
    return [sys.executable, ROOT / "scripts/submit.py", "--driver-memory", "1g", *options, *map(str, arguments)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_process(command, **options):
    """Yield the process, and kill its process group on exit."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": build_environment(), **options}
    with subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_command(command, expected_code=0, **options):
    with start_process(command, **options) as process:
        output = process.communicate(timeout=1200)[0]
    assert process.returncode == expected_code, output[-6000:]
    return output


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def find_descendants(pid, substring):
    """Return the descendants of `pid` that have `substring` in their command line."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,ppid=,command="], capture_output=True, text=True).stdout
    rows = [line.split(None, 2) for line in listing.splitlines()]
    descendants = {str(pid)}
    while children := {row[0] for row in rows if row[1] in descendants} - descendants:
        descendants |= children
    return [int(row[0]) for row in rows if row[0] in descendants and substring in row[-1]]
