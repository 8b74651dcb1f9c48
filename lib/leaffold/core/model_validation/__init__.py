"""Consistency checks for a loaded model. The Numba kernels check no bounds, and checksums only detect damage.

Checks are registered by class. A class or a field without a check passes. Messages name the fields as
model.json stores them.
"""

from leaffold.core import serialization
from leaffold.core.model_validation import features, heads, trees  # noqa: F401  (They register their checks.)
from leaffold.core.model_validation.base import CHECKS, iterate_parts
from leaffold.errors import LeaffoldError


def validate_model(fitted: object) -> None:
    """Raise a LeaffoldError that names the first inconsistent part of the deserialized `fitted`."""
    for part in iterate_parts(fitted):
        kind = serialization.get_kind(type(part))
        if kind not in CHECKS:
            continue
        try:
            CHECKS[kind](part)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            # Anything but a LeaffoldError means that a field holds a value of another type.
            cause = error if isinstance(error, LeaffoldError) else f"a field has the wrong type ({error!r})"
            raise LeaffoldError(f"{serialization.STRUCTURE_FILE} has an inconsistent {kind!r}: {cause}.") from None
