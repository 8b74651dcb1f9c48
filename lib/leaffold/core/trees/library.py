"""The interface of a tree library's module, and the types that it takes and returns."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from leaffold.config.leaves import EnsembleSpec
from leaffold.core.data.encoder import Encoder
from leaffold.core.trees.forest import Forest


@dataclass(frozen=True)
class TrainingData:
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None

    def __getitem__(self, indices: np.ndarray) -> "TrainingData":
        return TrainingData(self.x[indices], self.y[indices], None if self.weight is None else self.weight[indices])


@dataclass(frozen=True)
class TrainingProblem:
    """The data for one ensemble. Every column and the label vary within `train`, which holds every class."""

    train: TrainingData
    # For early stopping, if the spec asks for it and there are enough rows.
    validation: TrainingData | None
    is_categorical: list[bool]
    # 0 for regression.
    class_count: int
    threads: int

    @property
    def is_multiclass(self) -> bool:
        return self.class_count > 2

    def select_objective(self, *, regression: str, binary: str, multiclass: str) -> str:
        """Return the library's name for this problem's objective."""
        return {0: regression, 2: binary}.get(self.class_count, multiclass)

    def count_rounds(self, tree_count: int) -> int:
        """Return the boosting rounds that give at most `tree_count` trees, at one tree per class per round."""
        return tree_count // self.class_count if self.is_multiclass else tree_count


class LeafPredictor(Protocol):
    """A serializable model that only its library can traverse. `table` holds its input columns, in order."""

    def predict_leaves(self, table: pa.Table) -> np.ndarray: ...

    def to_forest(self, table: pa.Table) -> tuple[Encoder, Forest]:
        """Return the same trees with splits that rules can express. They are exact for the values in `table`."""


@dataclass(frozen=True)
class ExternalModel:
    """The parsed file of a model that the user trained. Features are identified by index."""

    forest: Forest
    feature_count: int
    # Empty if it was trained on an array without column names.
    feature_names: list[str]
    # Values in the order of their codes.
    categories: dict[int, list[object]] = field(default_factory=dict)
    # The number of features that were categorical in a data frame, but whose values the file does not map to codes.
    unmapped_categorical_count: int = 0
    # Whether the library compares numbers in double precision.
    use_float64: bool = False
    leaf_predictor: LeafPredictor | None = None


class TreeLibrary(Protocol):
    """A module that imports its library only inside these calls."""

    def check_installed(self) -> None:
        """Raise a LeaffoldError if `fit_forest` needs an extra that is not installed."""

    def fit_forest(self, spec: EnsembleSpec, problem: TrainingProblem) -> Forest: ...

    def matches_format(self, content: bytes) -> bool:
        """Return whether a file looks like one of this library's models."""

    def parse_model_file(self, content: bytes) -> ExternalModel: ...
