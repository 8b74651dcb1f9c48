"""Leak-free text scores, tree-leaf features and distributed XGBoost on Spark."""

from typing import TYPE_CHECKING, Any

from leaffold.errors import LeaffoldError

__version__ = "0.2.0"
__all__ = ["LeaffoldError", "Model", "fit", "load"]

if TYPE_CHECKING:
    from leaffold.api import fit, load
    from leaffold.model import Model


def __getattr__(name: str) -> Any:
    """The numeric libraries load on first use, so that `leaffold --help` need not wait for them."""
    if name in __all__:
        from leaffold import api

        return getattr(api, name)
    raise AttributeError(f"module 'leaffold' has no attribute {name!r}")
