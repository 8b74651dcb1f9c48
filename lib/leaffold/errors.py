"""The user-facing exception, and helpers for its messages."""

import errno
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from types import ModuleType

_DISK_FULL = re.compile("|".join(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


class LeaffoldError(ValueError):
    """A problem with the data, the config or the environment. The message is one line that names the cause."""


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a "Did you mean" sentence to append to an error about `name`; empty if no candidate is similar."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception that was being handled when the previous one was raised."""
    while error is not None:
        yield error
        error = error.__context__


def find_disk_full_message(error: BaseException) -> str | None:
    """Return the system's message if `error` reports a full disk or a quota. Spark passes these on only as text."""
    match = _DISK_FULL.search(str(error))
    return match[0] if match else None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise LeaffoldError(
            f"This needs {error.name}, from the {extra!r} extra: in a leaffold checkout, run pip install '.[{extra}]'."
        ) from error
