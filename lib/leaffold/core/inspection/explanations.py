"""Per-row explanations: what each feature added to the margin, and the words behind the text scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import frames
from leaffold.core.data.names import make_unique_names
from leaffold.core.fitted_model import FittedModel, validate_columns
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.heads.xgboost.trainer import pad_empty_columns
from leaffold.core.inspection.importance import load_booster
from leaffold.core.inspection.joint import compute_joint_contributions, get_joint_intercepts, get_joint_sources
from leaffold.core.inspection.words import compute_word_contributions, get_word_models
from leaffold.core.runtime.forks import make_fork_safe
from leaffold.core.trees.xgboost_trees import get_feature_types
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    import pandas as pd
    import xgboost

MARGIN = "margin"
CONTRIBUTIONS = "contributions"
WORDS = "words"
BASE = "(base)"
ENTITY = "(entity)"
_MAX_WORDS_PER_TEXT = 10
# XGBoost returns the SHAP values of every class at once, so these bound the size of one batch's result.
_MAX_BATCH_CELLS = 2**24
_MAX_BATCH_ROWS = 2000


@dataclass
class Explainer:
    """Explains the predictions of a model with an XGBoost head, on Arrow tables."""

    model: FittedModel

    @property
    def head(self) -> XGBoostHead:
        if not isinstance(self.model.head, XGBoostHead):
            raise LeaffoldError("Only the xgboost head, with head.leaves none, can explain its predictions.")
        return self.model.head

    @cached_property
    def text_columns(self) -> list[str]:
        return [tfidf.column for tfidf, _ in get_word_models(self.model.featurizer)]

    @cached_property
    def feature_names(self) -> list[str]:
        """The fields of `CONTRIBUTIONS`. The first is the part of the margin that no feature accounts for."""
        names = list(self.head.encoder.columns)
        if self.head.base_margin_columns:
            score_names = [name for columns in self._score_columns_by_source.values() for name in columns]
            names = list(dict.fromkeys([*names, *self.model.featurizer.schema.tabular.columns, *score_names]))
        entity_names = make_unique_names([ENTITY], names) if self.model.entity_effects else []
        return make_unique_names([BASE], names) + names + entity_names

    @cached_property
    def output_names(self) -> dict[str, str]:
        """The output column for each key of `explain`. It differs from the key if an input has that name."""
        keys = [MARGIN, CONTRIBUTIONS, WORDS] if self.text_columns else [MARGIN, CONTRIBUTIONS]
        return dict(zip(keys, make_unique_names(keys, [*self.model.inputs, self.model.target.column]), strict=True))

    @cached_property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each output column. Contributions and words are structs, which pandas reads as dicts."""
        word_list_type = pa.list_(pa.struct({"word": pa.string(), "contribution": pa.float64()}))
        type_by_key = {
            MARGIN: pa.float64(),
            CONTRIBUTIONS: pa.struct(dict.fromkeys(self.feature_names, pa.float64())),
            WORDS: pa.struct(dict.fromkeys(self.text_columns, word_list_type)),
        }
        return {name: type_by_key[key] for key, name in self.output_names.items()}

    def explain(self, table: pa.Table) -> dict[str, np.ndarray]:
        """Return [rows] margins, [rows, features] contributions and, with text, each row's words by text column."""
        cells_per_row = self.model.target.output_count * len(self.feature_names)
        batch_size = int(np.clip(_MAX_BATCH_CELLS // cells_per_row, 1, _MAX_BATCH_ROWS))
        starts = range(0, table.num_rows or 1, batch_size)
        batches = [self._explain_batch(table.slice(start, batch_size)) for start in starts]
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}

    def explain_to_arrow(self, table: pa.Table) -> list[pa.Array]:
        """Return the result of `explain` as a column for each of `output_types`."""
        explanation = self.explain(table)
        contributions = pa.StructArray.from_arrays(list(explanation[CONTRIBUTIONS].T), self.feature_names)
        columns = [pa.array(explanation[MARGIN]), contributions]
        if self.text_columns:
            columns.append(pa.array(explanation[WORDS], self.output_types[self.output_names[WORDS]]))
        return columns

    def _explain_batch(self, table: pa.Table) -> dict[str, np.ndarray]:
        head = self.head
        row_indices = np.arange(table.num_rows)
        table = self.model.featurizer.schema.normalize_table(table)
        models, offsets = self.model.route_new_rows(table)
        feature_table = self.model.featurizer.add_features(table, models)
        x = pad_empty_columns(head.encoder.to_matrix(feature_table))
        margins = head.forest.predict_margins(x) + head.compute_base_margins(feature_table) + offsets
        outputs = margins.argmax(axis=1)
        margin = margins[row_indices, outputs]
        if self.model.target.has_output_per_class:
            margin = margin - np.logaddexp.reduce(margins, axis=1)
        contributions = np.zeros((table.num_rows, len(self.feature_names)))
        if table.num_rows and (column_count := len(head.encoder.columns)):
            contributions[:, 1 : 1 + column_count] = self._compute_tree_shap(x)[row_indices, outputs, :-1]
        if head.base_margin_columns:
            self._add_joint_contributions(contributions, feature_table, models, outputs)
        if self.model.entity_effects:
            contributions[:, -1] = offsets[row_indices, outputs]
            if head.base_margin_columns:
                contributions[:, -1] += self._compute_intercept_shifts(models, outputs)
        contributions[:, 0] = margin - contributions.sum(axis=1)
        explanation = {MARGIN: margin, CONTRIBUTIONS: contributions}
        if self.text_columns:
            explanation[WORDS] = self._explain_words(table, models, outputs)
        return explanation

    def _add_joint_contributions(
        self, contributions: np.ndarray, feature_table: pa.Table, models: np.ndarray, outputs: np.ndarray
    ) -> None:
        index_by_feature = {name: index for index, name in enumerate(self.feature_names)}
        row_indices = np.arange(feature_table.num_rows)
        for source, terms in compute_joint_contributions(self.model.featurizer, feature_table, models, outputs).items():
            # A text has a score column per output, and a tabular column serves all outputs.
            feature_names = self._score_columns_by_source.get(source, [source])
            feature_indices = np.array([index_by_feature[name] for name in feature_names])
            contributions[row_indices, feature_indices[outputs % len(feature_indices)]] += terms

    def _compute_intercept_shifts(self, models: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """A seen entity is scored by a fold's joint model, whose intercept differs from that of the refitted one."""
        featurizer = self.model.featurizer
        intercepts = get_joint_intercepts(featurizer)
        return intercepts[models, outputs] - intercepts[featurizer.folds.refit_model_index, outputs]

    def _explain_words(self, table: pa.Table, models: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        words_by_column = {
            tfidf.column: compute_word_contributions(tfidf, weights, table, models, outputs, _MAX_WORDS_PER_TEXT)
            for tfidf, weights in get_word_models(self.model.featurizer)
        }
        records = ({column: words[row] for column, words in words_by_column.items()} for row in range(table.num_rows))
        return np.fromiter(records, object, table.num_rows)

    @cached_property
    def _score_columns_by_source(self) -> dict[str, list[str]]:
        """A text's or vector's term in the joint model is attributed to the score columns of its separate model."""
        featurizer = self.model.featurizer
        return {source: featurizer.get_score_columns(source) for source in get_joint_sources(featurizer)}

    @make_fork_safe
    def _compute_tree_shap(self, x: np.ndarray) -> np.ndarray:
        """Return [rows, outputs, columns + 1] SHAP values. The last is the bias."""
        import xgboost

        feature_types = get_feature_types(self.head.encoder.is_categorical)
        matrix = xgboost.DMatrix(x, feature_types=feature_types, enable_categorical=True)
        return self._booster.predict(matrix, pred_contribs=True, strict_shape=True)

    @cached_property
    def _booster(self) -> "xgboost.Booster":
        return load_booster(self.head)


def explain_frame(model: FittedModel, predictions: "pd.DataFrame") -> "pd.DataFrame":
    """Return the result of `Model.predict` with the explanation's columns. Contributions and words are dicts."""
    explainer = Explainer(model)
    column_names = [str(name) for name in predictions.columns]
    validate_columns(column_names, [], explainer.output_types)
    source_names = model.featurizer.schema.match_columns(column_names, model.inputs)
    explanation = explainer.explain(frames.select_inputs(predictions, source_names, model.inputs))
    records = (dict(zip(explainer.feature_names, row, strict=True)) for row in explanation[CONTRIBUTIONS].tolist())
    explanation[CONTRIBUTIONS] = np.fromiter(records, object, len(predictions))
    return predictions.assign(**{name: explanation[key] for key, name in explainer.output_names.items()})
