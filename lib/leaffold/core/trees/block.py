"""A leaf block: one ensemble's leaf ids for the rows of a table, and the rule behind each id."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.encoder import Encoder
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import LeafPredictor
from leaffold.core.trees.nodes import PathStep, to_offsets
from leaffold.core.trees.rules import Rule, ThresholdFormat, build_condition, infer_threshold_format

if TYPE_CHECKING:
    import pandas as pd


@serializable("tree_inputs", stored_names={"use_float64": "doubles", "leaf_predictor": "scorer"})
@dataclass
class TreeInputs:
    """How a table's `columns` are converted to a forest's features."""

    columns: list[str]
    # The forest's features: `columns`, and any synthetic ones that `leaf_predictor` adds.
    encoder: Encoder
    # Whether numbers keep double precision, as they do in a LightGBM model that was trained on them.
    use_float64: bool = False
    leaf_predictor: LeafPredictor | None = None

    def predict_leaves(self, forest: Forest, table: pa.Table) -> np.ndarray:
        if self.leaf_predictor:
            return self.leaf_predictor.predict_leaves(table.select(self.columns))
        matrix = self.encoder.to_matrix(table)
        if self.use_float64:
            matrix = matrix.astype(np.float64)
            for index, name in enumerate(self.columns):
                if name not in self.encoder.categories:
                    matrix[:, index] = values.to_float64(table[name], name)
        return forest.predict_leaves(matrix)

    def infer_threshold_formats(self, table: pa.Table) -> dict[str, ThresholdFormat]:
        numeric = [name for name in self.columns if name not in self.encoder.categories]
        return {name: "double" if self.use_float64 else infer_threshold_format(table[name], name) for name in numeric}


@serializable("leaf_labels", stored_names={"row_counts": "rows"})
@dataclass(eq=False)
class LeafLabels:
    """Label statistics of the sample in every leaf, in tree order.

    `means` holds each `Rule.label_mean`, and `codes` the index of each `Rule.label` in `classes`.
    """

    row_counts: np.ndarray
    means: np.ndarray
    codes: np.ndarray
    classes: list[Any]

    @classmethod
    def from_leaves(cls, leaves: np.ndarray, leaf_counts: np.ndarray, target: Target, y: np.ndarray) -> Self:
        offsets = to_offsets(leaf_counts)
        row_counts = np.zeros(offsets[-1], np.int32)
        sums = np.zeros(offsets[-1])
        codes = np.ones(offsets[-1], np.int32)  # A binary task reports its second class.
        for tree, leaf_count in enumerate(leaf_counts):
            ids = leaves[:, tree].astype(np.intp)
            tree_slice = slice(offsets[tree], offsets[tree + 1])
            row_counts[tree_slice] = np.bincount(ids, minlength=leaf_count)
            if target.has_output_per_class:
                cells = ids * target.output_count + y.astype(np.intp)
                class_counts = np.bincount(cells, minlength=leaf_count * target.output_count).reshape(leaf_count, -1)
                sums[tree_slice] = class_counts.max(axis=1)
                codes[tree_slice] = class_counts.argmax(axis=1)
            else:
                sums[tree_slice] = np.bincount(ids, y, minlength=leaf_count)
        means = sums / np.where(row_counts > 0, row_counts, np.nan)
        return cls(row_counts, means, codes, target.classes)


@serializable("leaf_block", stored_names={"threshold_formats": "notations"})
@dataclass(eq=False)
class LeafBlock:
    """One named ensemble, whose leaf ids are one output column."""

    name: str
    inputs: TreeInputs
    forest: Forest
    labels: LeafLabels
    # How rules print each numeric column's thresholds.
    threshold_formats: dict[str, ThresholdFormat]

    @property
    def columns(self) -> list[str]:
        """The columns that `predict_leaves` reads."""
        return self.inputs.columns

    @property
    def leaf_counts(self) -> np.ndarray:
        """Leaves per tree."""
        return self.forest.leaf_counts

    def predict_leaves(self, table: pa.Table) -> np.ndarray:
        """Return int16 [rows, trees]."""
        return self.inputs.predict_leaves(self.forest, table)

    def get_rule(self, tree: int, leaf: int) -> Rule:
        """Return the conditions under which a row reaches `leaf`. Its `str` is the readable form."""
        steps_by_feature: dict[int, list[PathStep]] = {}
        for step in self.forest.get_path(tree, leaf):
            steps_by_feature.setdefault(self.forest.feature[step.node], []).append(step)
        conditions = []
        for feature, steps in steps_by_feature.items():
            column = self.inputs.encoder.columns[feature]
            categories = self.inputs.encoder.categories.get(column)
            threshold_format = self.threshold_formats.get(column, "short")
            if condition := build_condition(self.forest, steps, column, categories, threshold_format):
                conditions.append(condition)
        labels = self.labels
        index = self._leaf_offsets[tree] + leaf
        row_count = int(labels.row_counts[index])
        label = labels.classes[labels.codes[index]] if labels.classes and row_count else None
        return Rule(tuple(conditions), row_count, float(labels.means[index]), label)

    def list_rules(self) -> "pd.DataFrame":
        """Return a row per leaf: tree, leaf, rule, rows, label_mean and, for classification, label."""
        import pandas as pd

        records = []
        for tree, leaf_count in enumerate(self.leaf_counts):
            for leaf in range(leaf_count):
                rule = self.get_rule(tree, leaf)
                records.append((tree, leaf, str(rule), rule.rows, rule.label_mean, rule.label))
        frame = pd.DataFrame(records, columns=["tree", "leaf", "rule", "rows", "label_mean", "label"])
        return frame if self.labels.classes else frame.drop(columns="label")

    @cached_property
    def _leaf_offsets(self) -> np.ndarray:
        return to_offsets(self.leaf_counts)
