"""An exclusive lock on an output directory. It needs only whole-file writes and listings, as object stores offer.

A job writes a unique empty lock file and then lists the directory. It holds the lock if the listing shows no other
live job. A second file, the heartbeat, renews the lease. The lock file is never written again, so a job whose lock was
taken over cannot restore it.
"""

import hashlib
import itertools
import os
import random
import re
import socket
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from leaffold.errors import LeaffoldError
from leaffold.io.storage import Location

LEASE_SECONDS = 60
_HEARTBEAT_SECONDS = 10
_ATTEMPT_COUNT = 4
_MAX_BACKOFF_SECONDS = 0.2
_LOCK_NAME = re.compile(r"_leaffold_lock\.(?P<machine_id>[0-9a-f]+)\.(?P<pid>\d{1,9})\.[0-9a-f]{32}")


def is_lock_file(name: str) -> bool:
    return _LOCK_NAME.match(name) is not None


class DirectoryLock:
    """A context manager. If it had to create `directory` and nothing else was written there, it removes it again."""

    def __init__(self, directory: Location):
        self.directory = directory
        self._name = f"_leaffold_lock.{_get_machine_id()}.{os.getpid()}.{uuid.uuid4().hex}"
        self._lock_file = directory / self._name
        self._heartbeat_file = directory / f"{self._name}.heartbeat"
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew_lease, daemon=True)
        self._created_directory = False

    def __enter__(self) -> "DirectoryLock":
        self._created_directory = not self.directory.exists()
        try:
            self._acquire()
            self._heartbeat.start()
        except BaseException:
            self._delete_files()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._heartbeat.join()
        self._delete_files()

    def check_held(self) -> None:
        """Raise if another job has taken the lock over."""
        if not self._lock_file.exists():
            raise LeaffoldError(
                f"This job lost its lock on {self.directory} and has stopped writing there. Another job takes the lock "
                f"over when it has not been renewed for {LEASE_SECONDS} s."
            )

    def _acquire(self) -> None:
        for attempt in itertools.count(1):
            self._lock_file.write(b"")
            holder = self._find_holder()
            if holder is None:
                return
            self._lock_file.delete()
            if attempt == _ATTEMPT_COUNT:
                machine = "this machine" if holder["machine_id"] == _get_machine_id() else "another machine"
                raise LeaffoldError(
                    f"Another job (process {holder['pid']} on {machine}) is writing to {self.directory}. Wait for it, "
                    f"or choose another output. If that job has died, its lock expires within {LEASE_SECONDS} s."
                )
            # Two jobs that start together see each other's lock files, and both back off.
            time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))

    def _find_holder(self) -> re.Match[str] | None:
        """Return the parsed lock name of another live job, if there is one. Delete the files of dead jobs."""
        modification_times = self.directory.get_modification_times()
        # Both times come from the storage's clock, so the machines' clocks need not agree.
        now = modification_times.get(self._name)
        if now is None:
            raise LeaffoldError(f"Cannot lock {self.directory}: its listing lacks the new file {self._name}.")
        files_by_lock = defaultdict(list)
        for name in modification_times:
            if (match := _LOCK_NAME.match(name)) and match[0] != self._name:
                files_by_lock[match[0]].append(name)
        for lock_name, names in files_by_lock.items():
            owner = _LOCK_NAME.match(lock_name)
            assert owner
            has_expired = now - max(modification_times[name] for name in names) > LEASE_SECONDS
            has_exited = owner["machine_id"] == _get_machine_id() and not _is_running(int(owner["pid"]))
            if not has_expired and not has_exited:
                return owner
            for name in sorted(names):
                (self.directory / name).delete()
        return None

    def _renew_lease(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            # The lease outlasts several failed renewals.
            with suppress(LeaffoldError):
                self.check_held()
                self._heartbeat_file.write(b"")

    def _delete_files(self) -> None:
        # A file that cannot be deleted expires.
        with suppress(LeaffoldError):
            self._heartbeat_file.delete()
            self._lock_file.delete()
            if self._created_directory:
                self.directory.delete_if_empty()


def _get_machine_id() -> str:
    """Return an id of the PID namespace, so it differs between containers on one host."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # Another user's process.
        return True
    with suppress(OSError):  # A killed process is a zombie until its parent reaps it.
        return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" Z")
    return True
