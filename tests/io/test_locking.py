import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import start_process, wait_until
from pyarrow import fs

import leaffold
from leaffold import LeaffoldError, cli
from leaffold.io import locking
from leaffold.io.locking import LEASE_SECONDS, DirectoryLock
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.storage import Location

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
LOCK_HOLDER_PROGRAM = """
import sys, time
from leaffold.io.locking import DirectoryLock
from leaffold.io.storage import Location
with DirectoryLock(Location.parse(sys.argv[1])):
    print("locked", flush=True)
    time.sleep(600)
"""


@pytest.fixture(params=["disk", "object_store"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return Location.parse(tmp_path)
    # Location treats any other file system as an object store, and so uses no renames. A store's keys need no parent.
    monkeypatch.setattr(Location, "_create_parent", lambda self: self.filesystem.create_dir(os.path.dirname(self.path)))
    return Location("store://bucket", fs.SubTreeFileSystem(str(tmp_path.parent), fs.LocalFileSystem()), tmp_path.name)


def expire_locks(path):
    expired = time.time() - LEASE_SECONDS - 1
    for file in path.glob("_leaffold_lock*"):
        os.utime(file, (expired, expired))


def test_second_lock_is_refused_until_the_first_is_released(directory):
    with DirectoryLock(directory) as first:
        with pytest.raises(LeaffoldError, match=f"process {os.getpid()} on this machine"), DirectoryLock(directory):
            pass
        first.check_held()
    with DirectoryLock(directory):
        pass
    assert directory.list_names() == []


def test_threads_that_start_together_never_share_the_lock(directory):
    thread_count = 4
    barrier = threading.Barrier(thread_count, timeout=120)

    def try_lock(_):
        barrier.wait()
        try:
            with DirectoryLock(directory):
                barrier.wait()
                return True
        except LeaffoldError:
            barrier.wait()
            return False

    with ThreadPoolExecutor(thread_count) as pool:
        holder_counts = [sum(pool.map(try_lock, range(thread_count))) for _ in range(3)]
    assert max(holder_counts) == 1


def test_lock_of_a_process_ends_when_it_is_killed(tmp_path):
    with start_process([sys.executable, "-c", LOCK_HOLDER_PROGRAM, tmp_path]) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(LeaffoldError, match=f"process {process.pid} "), DirectoryLock(Location.parse(tmp_path)):
            pass
        process.send_signal(signal.SIGKILL)
        # On Linux, an unreaped process counts as dead too.
        os.waitid(os.P_PID, process.pid, os.WEXITED | (os.WNOWAIT if sys.platform == "linux" else 0))
        with DirectoryLock(Location.parse(tmp_path)):
            pass
    assert list(tmp_path.iterdir()) == []


def test_lock_of_another_machine_lasts_for_the_lease(directory, tmp_path):
    (tmp_path / f"_leaffold_lock.abc.999999999.{'0' * 32}").touch()
    with pytest.raises(LeaffoldError, match="another machine"), DirectoryLock(directory):
        pass
    expire_locks(tmp_path)
    with DirectoryLock(directory):
        assert len(directory.list_names()) == 1


def test_heartbeat_renews_the_lease(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", 0.05)
    with DirectoryLock(directory):
        expire_locks(tmp_path)
        wait_until(lambda: max(directory.get_modification_times().values()) > time.time() - LEASE_SECONDS)
        with pytest.raises(LeaffoldError, match="Another job"), DirectoryLock(directory):
            pass


def test_job_that_lost_its_lock_neither_commits_nor_deletes(directory, tmp_path):
    first = OutputDirectory(directory, overwrite=True).stage_replacement()
    (first.__enter__() / "part-first").write(b"")
    expire_locks(tmp_path)
    with OutputDirectory(directory, overwrite=True).stage_replacement() as staging:
        (staging / "part-second").write(b"")
        with pytest.raises(LeaffoldError, match="lost its lock"):
            first.__exit__(None, None, None)
    assert directory.list_files() == ["_leaffold.json", "part-second"]


def test_output_written_after_validation_is_not_replaced(directory):
    validated_first = OutputDirectory(directory, overwrite=False)
    validated_first.validate()
    with OutputDirectory(directory, overwrite=False).stage_replacement() as staging:
        (staging / "part-0").write(b"")
    with pytest.raises(LeaffoldError, match="already exists"), validated_first.stage_replacement():
        pass


@pytest.mark.parametrize("command", ["fit", "text-features", "leaf-features", "train", "predict"])
def test_command_is_refused_on_a_locked_output(tmp_path, command):
    options = ["--model", f"{FIXTURES}/binary/model"] if command == "predict" else ["--label", "clicked"]
    with DirectoryLock(Location.parse(tmp_path)), pytest.raises(SystemExit, match="Error: Another job"):
        cli.main([command, "--data", f"{FIXTURES}/rows.parquet", "--out", str(tmp_path), "--overwrite", *options])
    assert list(tmp_path.iterdir()) == []


def test_python_calls_are_refused_on_a_locked_output(tmp_path):
    from leaffold.demo import products

    with DirectoryLock(Location.parse(tmp_path)):
        with pytest.raises(LeaffoldError, match="Another job"):
            leaffold.load(FIXTURES / "binary/model").save(tmp_path, overwrite=True)
        with pytest.raises(LeaffoldError, match="Another job"):
            leaffold.fit(products(50), "clicked", out=tmp_path, overwrite=True)
