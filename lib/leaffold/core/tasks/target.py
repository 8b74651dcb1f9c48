"""The label: its column, its task and its classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from leaffold.core.data import values
from leaffold.core.serialization import serializable
from leaffold.core.tasks.base import Task
from leaffold.core.tasks.registry import TASKS


@serializable("target", stored_names={"task_name": "task"})
@dataclass
class Target:
    """`classes` holds the original label values, sorted. It is empty unless the task is classification."""

    column: str
    task_name: str
    classes: list[Any]

    @property
    def task(self) -> Task:
        return TASKS[self.task_name]

    @property
    def output_count(self) -> int:
        """The number of margins per row."""
        return self.task.count_outputs(len(self.classes))

    @property
    def has_output_per_class(self) -> bool:
        return self.output_count > 1

    def encode(self, labels: values.Column) -> np.ndarray:
        """Return `y` as float64: the number itself, or the class's index in `classes`."""
        if not self.task.is_classification:
            return values.to_float64(labels, self.column)
        code_by_name = {values.canonicalize(label) or "": code for code, label in enumerate(self.classes)}
        return values.to_codes(labels, code_by_name).astype(np.float64)

    def to_expected_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the [rows, outputs] scores of a perfect model."""
        return self.task.to_expected_scores(y, self.output_count)

    def get_score_names(self, family: str) -> list[str]:
        """Return a column name per output."""
        if not self.has_output_per_class:
            return [family]
        names = [f"{family}_{values.canonicalize(label)}" for label in self.classes]
        # Spark cannot hold two columns whose names differ only in case.
        if len({name.lower() for name in names}) < len(names):
            return [f"{name}_{code}" for code, name in enumerate(names)]
        return names
