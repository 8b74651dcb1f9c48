"""An external CatBoost model with categorical features. Its file has only their hashes, so CatBoost must score it."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.encoder import Encoder
from leaffold.core.serialization import EmbeddedFile, serializable
from leaffold.core.trees.catboost_json import PLACEHOLDER_SPLIT, JsonObject, Split, build_forest, export_json
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.nodes import to_offsets
from leaffold.errors import import_extra

if TYPE_CHECKING:
    import catboost

# Rules list the values of a column that has at most this many.
_MAX_LISTED_CATEGORIES = 1000
_BOOLEAN_CATEGORIES = {"true": "1", "false": "0"}


def import_catboost() -> ModuleType:
    return import_extra("catboost", "catboost")


def load_model(content: bytes) -> "catboost.CatBoost":
    library = import_catboost()
    try:
        return library.CatBoost().load_model(stream=io.BytesIO(content))
    except library.CatBoostError as error:
        raise ValueError(str(error)) from error


@serializable("catboost_scorer")
@dataclass(eq=False)
class CatBoostLeafPredictor:
    """A `LeafPredictor` that maps CatBoost's leaf indices to the forest's leaf ids, which count from left to right."""

    file: EmbeddedFile
    # [trees]: the offset of each tree in `leaf_ids`.
    tree_starts: np.ndarray
    leaf_ids: np.ndarray

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        # The export does not number its leaves, so a copy of the model gets their indices as leaf values.
        model = load_model(content)
        leaf_counts = model.get_tree_leaf_counts()
        value_count = len(model.get_leaf_values())
        values_per_leaf = value_count / leaf_counts.sum()
        model.set_leaf_values(np.arange(value_count) // values_per_leaf)
        document = export_json(model)
        document["scale_and_bias"][0] = 1
        forest = build_forest(document)
        catboost_indices = forest.values[forest.is_leaf, 0].astype(np.intp)
        leaf_ids = np.zeros(leaf_counts.sum(), np.int16)
        leaf_ids[catboost_indices] = forest.leaf_ids[forest.is_leaf]
        file = EmbeddedFile(f"catboost/{hashlib.sha256(content).hexdigest()[:16]}.cbm", content)
        return cls(file, to_offsets(leaf_counts)[:-1], leaf_ids)

    @cached_property
    def model(self) -> "catboost.CatBoost":
        return load_model(self.file.content)

    def predict_leaves(self, table: pa.Table) -> np.ndarray:
        import pandas as pd

        if not table.num_rows:
            return np.empty((0, self.model.tree_count_), np.int16)
        categorical_indices = self.model.get_cat_feature_indices()
        columns = {}
        for index, name in enumerate(table.column_names):
            key = self.model.feature_names_[index] or index
            if index in categorical_indices:
                columns[key] = _to_category_strings(table[name])
            else:
                columns[key] = values.to_float32(table[name], name)
        pool = import_catboost().Pool(pd.DataFrame(columns), cat_features=categorical_indices, thread_count=1)
        return self.leaf_ids[self.model.calc_leaf_indexes(pool, thread_count=1) + self.tree_starts]

    def to_forest(self, table: pa.Table) -> tuple[Encoder, Forest]:
        """Convert a split on one categorical column to the set of values that it sends right in `table`.

        A split on a statistic of several columns, or of too many values to list, reads a synthetic yes/no column.
        """
        document = export_json(self.model)
        features_info = document["features_info"]
        names = table.column_names
        encoder = _build_encoder(table, features_info)
        codes = {name: values.to_codes(table[name], lookup) for name, lookup in encoder.code_tables.items() if lookup}
        split_columns = [[names[index] for index in indices] for indices in _get_split_features(features_info)]
        leaves_by_tree = np.ascontiguousarray(self.predict_leaves(table).T)
        # By `split_index`: which codes go right. The last element is for a missing value.
        right_masks: dict[int, np.ndarray] = {}

        def record_split(split: JsonObject, tree: int, right_leaves: range) -> Split:
            name, *other_names = split_columns[split["split_index"]]
            if name in codes and not other_names:
                mask = right_masks.setdefault(split["split_index"], np.zeros(len(encoder.categories[name]) + 1, bool))
                leaves = leaves_by_tree[tree]
                went_right = (leaves >= right_leaves.start) & (leaves < right_leaves.stop)
                mask[codes[name][went_right]] = True
            return PLACEHOLDER_SPLIT

        def convert_split(split: JsonObject, _tree: int, _right_leaves: range) -> Split:
            split_index = split["split_index"]
            columns = split_columns[split_index]
            if split_index in right_masks:
                mask = right_masks[split_index]
                right_codes = np.flatnonzero(mask[:-1]).tolist()
                return Split(names.index(columns[0]), missing_goes_right=mask[-1], split_categories=right_codes)
            synthetic_name = f"CatBoost test {split_index} of {', '.join(columns)}"
            if synthetic_name not in encoder.columns:
                encoder.columns = [*encoder.columns, synthetic_name]
                encoder.categories[synthetic_name] = ["no", "yes"]
            return Split(encoder.columns.index(synthetic_name), split_categories=[1])

        # Many nodes share a split, so all are recorded before any is converted.
        build_forest(document, record_split)
        return encoder, build_forest(document, convert_split)


def _build_encoder(table: pa.Table, features_info: JsonObject) -> Encoder:
    """Return an encoder with the values in `table`. A column with too many to list gets none."""
    categories = {}
    for feature in features_info["categorical_features"]:
        index = feature["flat_feature_index"]
        distinct = set(filter(None, values.factorize(table[index])[0]))
        categories[table.column_names[index]] = sorted(distinct) if len(distinct) <= _MAX_LISTED_CATEGORIES else []
    return Encoder(table.column_names, categories)


def _to_category_strings(column: values.Column) -> np.ndarray:
    """Return categories as CatBoost reads them. It rejects a missing one, so that is "nan", as after `astype(str)`."""
    array = values.to_contiguous_array(column)
    if values.is_string(array.type):
        return array.fill_null("nan").to_numpy(zero_copy_only=False)
    distinct, indices = values.factorize(array)
    strings = [_BOOLEAN_CATEGORIES.get(value, value) if value else "nan" for value in distinct]
    return np.array(strings)[indices]


def _get_split_features(features_info: JsonObject) -> list[list[int]]:
    """Return the features that each split reads, by `split_index`: numeric splits, then one-hot, then statistics."""
    numeric = features_info.get("float_features") or []
    categorical = features_info["categorical_features"]
    split_features = [[feature["flat_feature_index"]] for feature in numeric for _ in feature["borders"] or []]
    split_features += [[feature["flat_feature_index"]] for feature in categorical for _ in feature.get("values") or []]
    for statistic in features_info.get("ctrs", []):
        features = [
            categorical[element["cat_feature_index"]]
            if "cat_feature_index" in element
            else numeric[element["float_feature_index"]]
            for element in statistic["elements"]
        ]
        indices = list(dict.fromkeys(feature["flat_feature_index"] for feature in features))
        split_features += [indices for _ in statistic["borders"]]
    return split_features
