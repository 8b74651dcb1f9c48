"""The tasks, by the config's `task`. To add one, implement `Task` and list it here."""

from pkgutil import resolve_name

from leaffold.core.tasks.base import Task

_TASK_CLASSES = {
    "binary": "leaffold.core.tasks.classification:BinaryTask",
    "multiclass": "leaffold.core.tasks.classification:MulticlassTask",
    "regression": "leaffold.core.tasks.regression:RegressionTask",
}
TASKS: dict[str, Task] = {name: resolve_name(path)() for name, path in _TASK_CLASSES.items()}
