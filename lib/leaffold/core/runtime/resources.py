"""The CPU and memory limits of this machine, or of its container."""

import os
from contextlib import suppress
from pathlib import Path


def count_cores() -> int:
    """Return the number of usable cores, within the CPU affinity and a container's CPU quota."""
    from joblib import cpu_count  # Slow to import, and most importers of this module do not need it.

    return cpu_count()


def get_memory_bytes() -> int:
    """Return the physical memory, or the cgroup's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file_name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file_name).read_text()))
    return min(limits)
