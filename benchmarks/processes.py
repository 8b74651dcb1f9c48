"""Measuring the time and memory of a command, together with every process that it starts."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

LEAFFOLD = str(Path(sys.executable).with_name("leaffold"))
_POLL_SECONDS = 0.25
_GIB = 2**30


class MemoryUsage(NamedTuple):
    """Resident memory of a process tree, in GiB.

    Attributes:
        total: The sum over the processes, which counts a shared page once for each process that maps it.
        anonymous: `total` without file-backed pages, such as those of spilled arrays.
        driver: The root process alone.
        jvm: The largest Java process.
    """

    total: float = 0
    anonymous: float = 0
    driver: float = 0
    jvm: float = 0


@dataclass
class Measurement:
    seconds: float
    stdout: str
    peak_memory: MemoryUsage


def measure_command(*command: str | Path, **variables: str) -> Measurement:
    """Run `command` with the additional environment `variables`. Exit with its stderr if it fails."""
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"} | variables
    peak_memory = MemoryUsage()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=environment)
        while not _wait_for_exit(process, _POLL_SECONDS):
            peak_memory = MemoryUsage(*map(max, peak_memory, _read_memory_usage(process)))
        seconds = time.perf_counter() - start
        if process.returncode:
            stderr.seek(0)
            raise SystemExit(f"{command} exited with status {process.returncode}:\n{stderr.read()[-3000:]}")
        stdout.seek(0)
        return Measurement(seconds, stdout.read(), peak_memory)


def _wait_for_exit(process: psutil.Popen, timeout: float) -> bool:
    try:
        process.wait(timeout)
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        return False
    return True


def _read_memory_usage(root: psutil.Popen) -> MemoryUsage:
    try:
        driver_bytes = root.memory_info().rss
        processes = [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return MemoryUsage()
    total_bytes = file_bytes = jvm_bytes = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            command = process.cmdline()
            if not command:  # It is exiting, or in the middle of exec.
                continue
            is_jvm = Path(command[0]).name == "java"
            # Until it calls exec, a child of the JVM reports the JVM's command line and all of the JVM's memory.
            if is_jvm and command == psutil.Process(process.ppid()).cmdline():
                continue
            memory = process.memory_info()
            total_bytes += memory.rss
            file_bytes += getattr(memory, "shared", 0)
            if is_jvm:
                jvm_bytes = max(jvm_bytes, memory.rss)
    return MemoryUsage(
        total=total_bytes / _GIB,
        anonymous=(total_bytes - file_bytes) / _GIB,
        driver=driver_bytes / _GIB,
        jvm=jvm_bytes / _GIB,
    )
