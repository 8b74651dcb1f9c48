"""Lazy access to the libraries of the `language` extra."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from leaffold.errors import import_extra

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def import_library(module: str) -> ModuleType:
    """Import `module`, with telemetry disabled unless the environment enables it."""
    for variable, value in NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    return import_extra(module, "language")


@contextmanager
def limit_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Set PyTorch's thread count within the context. None leaves it unchanged.

    The count is restored because Spark reuses a Python worker, and its next task may have a single core.
    """
    torch = import_library("torch")
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


class LazyLoader:
    """Base class of a dataclass that caches native objects. Pickling and copying keep only its fields."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
