"""The holdout rows with the largest loss, with their values from the input table."""

from dataclasses import dataclass

import numpy as np

from leaffold.core.data.schema import Schema
from leaffold.core.fitted_model import FittedModel
from leaffold.core.inspection.report_samples import (
    MAX_QUOTED_CHARACTERS,
    HoldoutSample,
    ReportSamples,
    TextSamples,
    read_quoted_rows,
)
from leaffold.core.tasks.target import Target
from leaffold.report.rendering import format_number

_MAX_ROWS = 10
_MAX_TEXT_COLUMNS = 2
_MAX_TABULAR_COLUMNS = 3
# The tabular columns that fit in the width of an absent text column.
_TABULAR_COLUMNS_PER_TEXT = 2


@dataclass
class Cell:
    value: object
    is_text: bool = False
    is_truncated: bool = False


@dataclass
class WorstRow:
    """`probability` is that of the predicted class, and None in regression."""

    actual: object
    predicted: object
    probability: float | None
    cells: list[Cell]


@dataclass
class WorstPredictions:
    """`candidate_count` is the number of holdout rows that `rows` were selected from."""

    column_names: list[str]
    rows: list[WorstRow]
    candidate_count: int


def select_worst_predictions(model: FittedModel, samples: ReportSamples) -> WorstPredictions | None:
    holdout = samples.holdout
    quoted_keys = samples.text.quoted_keys
    if holdout is None or quoted_keys is None:
        return None
    candidates = np.flatnonzero(np.isin(holdout.key, quoted_keys))
    if not len(candidates):
        return None
    indices_by_loss = candidates[np.argsort(-holdout.loss[candidates], kind="stable")]
    # Duplicate rows share a key, and are listed once.
    first_occurrences = np.sort(np.unique(holdout.key[indices_by_loss], return_index=True)[1])
    worst_indices = indices_by_loss[first_occurrences[:_MAX_ROWS]]

    quoted_rows = read_quoted_rows(samples.text)
    column_names = [name for name in _select_columns(model, samples.text) if name in quoted_rows.column_names]
    quoted_index_by_key = {key: index for index, key in enumerate(quoted_keys.tolist())}
    quoted_indices = [quoted_index_by_key[key] for key in holdout.key[worst_indices].tolist()]
    records = quoted_rows.select(column_names).take(quoted_indices).to_pylist()
    rows = []
    for index, record in zip(worst_indices, records, strict=True):
        cells = [_build_cell(model.featurizer.schema, name, value) for name, value in record.items()]
        rows.append(_build_row(model.target, holdout, index, cells))
    return WorstPredictions(column_names, rows, len(candidates))


def _select_columns(model: FittedModel, samples: TextSamples) -> list[str]:
    """Return the first id, the first texts, and the most important tabular columns."""
    schema = model.featurizer.schema
    head_shares = model.metrics["importance"]["shares"]
    tabular_columns = sorted(
        schema.tabular.columns, key=lambda name: -head_shares.get(name, 0) - samples.joint_importance.get(name, 0)
    )
    text_columns = schema.get_columns("text")[:_MAX_TEXT_COLUMNS]
    tabular_count = _MAX_TABULAR_COLUMNS + _TABULAR_COLUMNS_PER_TEXT * (_MAX_TEXT_COLUMNS - len(text_columns))
    return [*schema.ids[:1], *text_columns, *tabular_columns[:tabular_count]]


def _build_cell(schema: Schema, column: str, value: object) -> Cell:
    if schema.roles.get(column) == "text":
        return Cell(value, is_text=True, is_truncated=len(str(value)) >= MAX_QUOTED_CHARACTERS)
    if isinstance(value, float) and column not in schema.ids:
        return Cell(format_number(value))
    return Cell(value)


def _build_row(target: Target, holdout: HoldoutSample, index: int, cells: list[Cell]) -> WorstRow:
    y = holdout.y[index]
    prediction = holdout.prediction[index]
    if not target.task.is_classification:
        return WorstRow(format_number(y), format_number(prediction), None, cells)
    probability = holdout.probability[index]
    if not target.has_output_per_class and prediction == 0:
        probability = 1 - probability
    return WorstRow(target.classes[int(y)], target.classes[prediction], probability, cells)
