"""Logging and timing the steps of a fit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from leaffold.log import log


class StageTimer:
    """`seconds` has the duration of each finished step, by its name in metrics.json."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def measure(self, name: str, description: str) -> Iterator[None]:
        log.info(f"{description} ...")
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 2)
        log.info(f"  done in {self.seconds[name]:.1f} s")
