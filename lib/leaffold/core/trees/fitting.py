"""Fitting the blocks of the `leaves:` section on a sample of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from leaffold.config.leaves import EnsembleSpec, LeavesConfig
from leaffold.core.data.encoder import Encoder
from leaffold.core.tasks.target import Target
from leaffold.core.trees.block import LeafBlock, LeafLabels, TreeInputs
from leaffold.core.trees.external_model import ExternalEnsemble
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import TrainingData, TrainingProblem
from leaffold.core.trees.registry import get_library
from leaffold.errors import LeaffoldError, get_first_line, suggest_name

# With fewer rows, early stopping and subsampling are turned off.
_MIN_ROWS_TO_HOLD_OUT = 50


def validate_blocks(
    config: LeavesConfig,
    feature_columns: Sequence[str],
    other_columns: Sequence[str] = (),
    *,
    external_models: Mapping[str, ExternalEnsemble] = {},
) -> None:
    """Raise, before any training, if a block's library is not installed or it reads an unavailable column.

    Only external models may read `other_columns`. `external_models` has an entry for each block with a `model`.
    """
    for spec in config.expand_specs():
        if spec.library:
            get_library(spec.library).check_installed()
        if spec.model:
            _validate_columns(spec, external_models[spec.name].inputs.columns, [*feature_columns, *other_columns])
        else:
            _validate_columns(spec, spec.columns, feature_columns)


def fit_blocks(
    config: LeavesConfig,
    table: pa.Table,
    encoder: Encoder,
    target: Target,
    y: np.ndarray,
    weight: np.ndarray | None,
    threads: int,
    *,
    external_models: Mapping[str, ExternalEnsemble] = {},
) -> list[LeafBlock]:
    """Return a block per ensemble of `config`, with the label statistics of its leaves in `table`.

    Ensembles are fitted on the columns of `encoder`. A block with a `model` is taken from `external_models`, is not
    refitted, and may read any column of `table`.
    """
    blocks = []
    for spec in config.expand_specs():
        if spec.model:
            inputs, forest = _bind_external_model(spec, external_models[spec.name], table)
        else:
            inputs, forest = _fit_ensemble(spec, table, encoder, target, y, weight, threads)
        labels = LeafLabels.from_leaves(inputs.predict_leaves(forest, table), forest.leaf_counts, target, y)
        blocks.append(LeafBlock(spec.name, inputs, forest, labels, inputs.infer_threshold_formats(table)))
    return blocks


def _validate_columns(spec: EnsembleSpec, required: Sequence[str], available: Sequence[str]) -> None:
    remedy = " If the table names the model's inputs differently, list them in 'columns'." if spec.model else ""
    for name in required:
        if name not in available:
            raise LeaffoldError(
                f"Leaf block {spec.name!r} needs column {name!r}, which is not among those it can use."
                f"{suggest_name(name, available)}{remedy}"
            )


def _bind_external_model(spec: EnsembleSpec, model: ExternalEnsemble, table: pa.Table) -> tuple[TreeInputs, Forest]:
    inputs = model.inputs
    _validate_columns(spec, inputs.columns, table.column_names)
    if not inputs.leaf_predictor:
        return inputs, model.forest
    encoder, forest = inputs.leaf_predictor.to_forest(table.select(inputs.columns))
    return replace(inputs, encoder=encoder), forest


def _fit_ensemble(
    spec: EnsembleSpec,
    table: pa.Table,
    encoder: Encoder,
    target: Target,
    y: np.ndarray,
    weight: np.ndarray | None,
    threads: int,
) -> tuple[TreeInputs, Forest]:
    _validate_columns(spec, spec.columns, encoder.columns)
    encoder = encoder.select_columns(spec.columns or encoder.columns)
    x = encoder.to_matrix(table)
    indices = np.arange(len(y)) if weight is None else np.flatnonzero(weight > 0)
    if len(indices) < _MIN_ROWS_TO_HOLD_OUT:
        spec = replace(spec, early_stopping=None, subsample=1.0)
    validation_count = len(indices) // 10 if spec.early_stopping else 0
    train, validation = np.split(indices, [len(indices) - validation_count])

    # The libraries handle constant columns and labels differently, so they are given none.
    is_usable = _find_varying_columns(x[train]) & _find_varying_columns(y[train, None])
    encoder = encoder.select_columns([encoder.columns[index] for index in np.flatnonzero(is_usable)])
    x = x[:, is_usable]
    inputs = TreeInputs(encoder.columns, encoder)
    if not is_usable.any():
        return inputs, Forest.create_single_leaf()

    if target.task.is_classification:
        y, class_count = _renumber_classes(y, train, max_classes=max(spec.trees, 2))
        validation = validation[y[validation] >= 0]
    else:
        y = _rescale_label(y, train)
        class_count = 0
    # The libraries' minimum leaf sizes assume a mean weight of about 1.
    data = TrainingData(x, y, None if weight is None else weight / weight[train].mean())
    problem = TrainingProblem(
        train=data[train],
        validation=data[validation] if len(validation) else None,
        is_categorical=encoder.is_categorical,
        class_count=class_count,
        threads=threads,
    )
    library = get_library(spec.library or "")
    try:
        return inputs, library.fit_forest(spec, problem)
    except Exception as error:
        if not spec.params:
            raise
        raise LeaffoldError(f"Leaf block {spec.name!r} failed with its 'params': {get_first_line(error)}") from error


def _find_varying_columns(x: np.ndarray) -> np.ndarray:
    """Return a mask of the columns with more than one value, where NaN equals NaN."""
    both_missing = np.isnan(x) & np.isnan(x[:1])
    return ((x != x[:1]) & ~both_missing).any(axis=0)


def _rescale_label(y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Standardize `y`, but only if float32 or the libraries' minimum split gain would lose its differences."""
    mean = y[train].mean()
    std = y[train].std()
    if 0.01 < std < 1e9 and abs(mean) < 1e4 * std:
        return y
    return (y - mean) / (std or 1)


def _renumber_classes(y: np.ndarray, train: np.ndarray, max_classes: int) -> tuple[np.ndarray, int]:
    """Return consecutive codes for the classes in `train`, with -1 for any other, and the number of codes.

    With more than `max_classes`, the rarest classes share the last code.
    """
    y = y.astype(np.intp)
    counts = np.bincount(y[train], minlength=y.max() + 1)
    classes = np.flatnonzero(counts)
    if len(classes) > max_classes:
        classes = classes[np.argsort(-counts[classes], kind="stable")]
    codes = np.full(len(counts), -1)
    codes[classes] = np.arange(len(classes)).clip(max=max_classes - 1)
    return codes[y], min(len(classes), max_classes)
