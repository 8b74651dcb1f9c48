"""A Spark standalone master and two workers on 127.0.0.1: `make cluster` and `make cluster-stop`."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shipping import get_build_directory, get_spark_home

_HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 120


def start_cluster(directory: Path, port: int, cores: int, memory: str) -> None:
    if any(map(_read_daemon_pid, directory.glob("*.pid"))):
        sys.exit("Error: the cluster is running already. To stop it: make cluster-stop")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    master = f"spark://{_HOST}:{port}"
    try:
        _launch_daemon(directory, "master", "master.Master", "--port", str(port))
        _wait_for_master_log(directory, lambda log: "I have been elected leader" in log)
        for name in ("worker-1", "worker-2"):
            resources = ["--cores", str(cores), "--memory", memory]
            _launch_daemon(directory, name, "worker.Worker", *resources, "--work-dir", str(directory / name), master)
        _wait_for_master_log(directory, lambda log: log.count("Registering worker") == 2)
    except BaseException:
        stop_cluster(directory)
        raise
    print(f"Two workers are running. Submit with:\n  ./spark-submit.sh --master {master} jobs/fit.py ...")


def stop_cluster(directory: Path) -> None:
    """Kill each daemon's process group, which includes its executors. The logs are kept."""
    for pid_file in directory.glob("*.pid"):
        if pid := _read_daemon_pid(pid_file):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        pid_file.unlink()
    for unpacked_environment in directory.glob("worker-*/*/*/leaffold-environment"):
        shutil.rmtree(unpacked_environment, ignore_errors=True)
    shutil.rmtree(directory / "scratch", ignore_errors=True)


def _launch_daemon(directory: Path, name: str, main_class: str, *arguments: str) -> None:
    spark_home = get_spark_home(os.environ)
    # As on a real cluster, the workers get a Python without packages: the base interpreter of .venv.
    path = [f"{sys.base_prefix}/bin", *(entry for entry in os.get_exec_path() if not entry.startswith(sys.prefix))]
    environment = {key: value for key, value in os.environ.items() if "PYTHON" not in key and key != "VIRTUAL_ENV"}
    environment |= {
        "PATH": os.pathsep.join(path),
        "SPARK_HOME": spark_home,
        "SPARK_LOCAL_IP": _HOST,
        "SPARK_LOCAL_DIRS": str(directory / "scratch"),
        "SPARK_DAEMON_MEMORY": "512m",
        "SPARK_DAEMON_JAVA_OPTS": "-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false -Dspark.port.maxRetries=0",
    }
    command = [f"{spark_home}/bin/spark-class", f"org.apache.spark.deploy.{main_class}"]
    command += ["--host", _HOST, "--webui-port", "0", *arguments]
    with open(directory / f"{name}.log", "wb") as log:
        daemon = subprocess.Popen(
            command,
            env=environment,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (directory / f"{name}.pid").write_text(str(daemon.pid))


def _wait_for_master_log(directory: Path, is_ready: Callable[[str], bool]) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not is_ready(log := (directory / "master.log").read_text()):
        time.sleep(0.5)
        if "BindException" in log:
            sys.exit("Error: the master's port is taken. Choose another, as in: make cluster PORT=7078")
        if time.monotonic() > deadline:
            sys.exit(f"Error: the cluster did not start. Its logs are in {directory}.")


def _read_daemon_pid(pid_file: Path) -> int | None:
    """Return the pid in `pid_file` if it is a Spark daemon's. After a reboot, it may belong to another program."""
    pid = int(pid_file.read_text())
    command = subprocess.run(["ps", "-ww", "-o", "command=", "-p", str(pid)], capture_output=True, text=True).stdout
    return pid if "org.apache.spark.deploy" in command else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--port", type=int, default=7077)
    parser.add_argument("--cores", type=int, default=1, help="per worker")
    parser.add_argument("--memory", default="2g", help="per worker")
    options = parser.parse_args()
    directory = get_build_directory() / "standalone"
    if options.action == "start":
        start_cluster(directory, options.port, options.cores, options.memory)
    else:
        stop_cluster(directory)


if __name__ == "__main__":
    main()
