"""The fitted model, on Arrow tables. A UDF, a pandas call and a single request all score through this."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from leaffold.core.data.key_counts import find_keys
from leaffold.core.data.shard import SEEN_BY_LEAVES
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.heads import registry  # noqa: F401  Registers every head's class for `deserialize`.
from leaffold.core.heads.base import Head
from leaffold.core.heads.entity_effects import EntityEffects
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.metrics_schema import FitMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.errors import LeaffoldError

PREDICTION = "prediction"
PROBABILITY = "probability"
EMBEDDING = "leaf_embedding"


@runtime_checkable
class EmbeddingHead(Protocol):
    """A head that learns leaf embeddings."""

    @property
    def embedding_width(self) -> int: ...

    def compute_embedding(self, table: pa.Table) -> np.ndarray:
        """Return [rows, embedding_width], from a table that has the input columns and the features."""


@runtime_checkable
class CompositeHead(Protocol):
    """A head that combines other heads."""

    @property
    def members_by_weight(self) -> list[Head]:
        """The members, in descending order of weight."""


@serializable("model")
@dataclass
class FittedModel:
    """Everything that a fit produces, and that a model directory stores."""

    featurizer: Featurizer
    leaves: LeafSet
    head: Head
    metrics: FitMetrics
    entity_effects: EntityEffects | None = None

    @property
    def target(self) -> Target:
        return self.featurizer.target

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that `predict` reads."""
        generated = {feature.name for feature in self.featurizer.features}
        names = dict.fromkeys([*self.featurizer.schema.roles, *self.leaves.columns])
        return [name for name in names if name not in generated]

    def get_transform_inputs(self, columns: Iterable[str]) -> list[str]:
        """Return the columns that `transform` reads from a table with `columns`."""
        return list(dict.fromkeys(self.inputs + self.featurizer.get_routing_inputs(columns)))

    @property
    def outputs(self) -> list[str]:
        """The columns that `predict` returns."""
        return [PREDICTION, PROBABILITY] if self.target.task.is_classification else [PREDICTION]

    def route_new_rows(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the cross-fitted model that scores each row, and the [rows, outputs] offsets of seen entities.

        `table` must be normalized.
        """
        folds = self.featurizer.folds
        model_indices = np.full(table.num_rows, folds.refit_model_index)
        offsets = np.zeros((table.num_rows, self.target.output_count))
        if self.entity_effects and folds.entities:
            keys = folds.entities.compute_entity_keys(table)
            indices = find_keys(self.entity_effects.keys, keys)
            has_effect = indices >= 0
            # The refit model was trained on the entity's labels, which the offset would count a second time.
            model_indices[has_effect] = folds.get_model_indices_by_key(keys[has_effect])
            offsets[has_effect] = self.entity_effects.offsets[indices[has_effect]]
        return model_indices, offsets

    def compute_serving_features(self, table: pa.Table) -> pa.Table:
        """Return `table` with the features that the head reads in `predict`."""
        table = self.featurizer.schema.normalize_table(table)
        model_indices, _ = self.route_new_rows(table)
        return self.featurizer.add_features(table, model_indices)

    def predict(self, table: pa.Table) -> dict[str, np.ndarray]:
        """Return the predictions. For classification they are class codes, with [rows, classes] probabilities."""
        table = self.featurizer.schema.normalize_table(table)
        model_indices, offsets = self.route_new_rows(table)
        margins = self.head.predict_margins(self.featurizer.add_features(table, model_indices)) + offsets
        task = self.target.task
        if not task.is_classification:
            return {PREDICTION: task.predict(margins)}
        return {PREDICTION: task.predict(margins), PROBABILITY: task.to_probabilities(margins)}

    def transform(self, table: pa.Table, *, embeddings: bool = False) -> dict[str, np.ndarray]:
        """Return the out-of-fold features, `SEEN_BY_LEAVES`, the leaf ids and, with `embeddings`, `EMBEDDING`.

        The caller sets `leaves.withheld_columns` to null in the rows that `SEEN_BY_LEAVES` marks.
        """
        table = self.featurizer.schema.normalize_table(table)
        feature_table = self.featurizer.add_out_of_fold_features(table)
        columns = {feature.name: feature_table[feature.name].to_numpy() for feature in self.featurizer.features}
        if self.leaves.seen_rows:
            columns[SEEN_BY_LEAVES] = self.leaves.find_seen_rows(table, self.featurizer.folds.time)
        columns |= self.leaves.predict_leaves(feature_table)
        if embeddings:
            columns[EMBEDDING] = self.embedding_head.compute_embedding(feature_table)
        return columns

    @cached_property
    def embedding_head(self) -> EmbeddingHead:
        """The head whose leaf embeddings `transform` returns: in a blend, the `EmbeddingHead` of highest weight."""
        heads = self.head.members_by_weight if isinstance(self.head, CompositeHead) else [self.head]
        embedding_head = next((head for head in heads if isinstance(head, EmbeddingHead)), None)
        if embedding_head is None or not embedding_head.embedding_width:
            raise LeaffoldError("This model has no leaf embeddings. Fit it with head.kind leafnet or boosted_leafnet.")
        validate_columns([*self.get_transform_inputs([]), *self.featurizer.schema.ids], required=[], added=[EMBEDDING])
        return embedding_head

    def get_passthrough_columns(self, columns: Iterable[str]) -> list[str]:
        """Return those of `columns` that `transform` returns unchanged."""
        schema = self.featurizer.schema
        present = set(columns)
        ids = [name for name in schema.match_columns(present, schema.ids) if name in present]
        return ids + schema.match_columns(present, schema.tabular.columns)


def validate_columns(columns: Iterable[str], required: Iterable[str], added: Iterable[str] = ()) -> None:
    """Raise unless `columns` has each name of `required` exactly once and, ignoring case, no name of `added`."""
    columns = list(columns)
    if missing := [name for name in required if name not in columns]:
        raise LeaffoldError(f"The table lacks columns that the model needs: {', '.join(map(repr, missing))}.")
    if duplicates := [name for name in required if columns.count(name) > 1]:
        raise LeaffoldError(f"The table has more than one column named {duplicates[0]!r}.")
    reserved = {name.lower() for name in added}
    if conflicts := [name for name in columns if name.lower() in reserved]:
        raise LeaffoldError(
            f"The table has a column named {conflicts[0]!r}, and leaffold adds one of that name. Rename it."
        )
