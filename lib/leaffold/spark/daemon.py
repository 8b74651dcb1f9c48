"""PySpark's worker daemon for local sessions. It imports the libraries once, so that each forked worker need not."""

import gc
import importlib
import os
import sys
import sysconfig

_PRELOADED_MODULES = (
    "pyspark.worker",
    "pandas",
    "xgboost",
    "leaffold.core.stages.text",
    "leaffold.core.stages.head",
    "leaffold.spark.execution.barrier",
)


def main() -> None:
    # Spark puts zipped copies of the installed pyspark first. They have no bytecode, and every task lists them again.
    pyspark_directory = os.path.join(sysconfig.get_path("purelib"), "pyspark", "")
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(pyspark_directory)]
    sys.path_importer_cache.clear()
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    _initialize_numba()
    # Workers run the garbage collector after every task. Freezing excludes the imported objects from it.
    gc.freeze()
    importlib.import_module("pyspark.daemon").manager()


def _initialize_numba() -> None:
    """Load Numba's type registries, which it otherwise does at the first kernel call in each worker."""
    # Private API: the public alternative is to call a kernel.
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()


if __name__ == "__main__":
    main()
