"""A model that the user trained, as a leaf block. `leaffold.io.external_models` reads the files."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from leaffold.config.leaves import EnsembleSpec
from leaffold.core.data import values
from leaffold.core.data.encoder import Encoder
from leaffold.core.trees.block import TreeInputs
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import ExternalModel
from leaffold.core.trees.registry import LIBRARIES
from leaffold.errors import LeaffoldError, suggest_name


@dataclass(frozen=True)
class ExternalEnsemble:
    """An external model whose features are bound to column names and categories."""

    inputs: TreeInputs
    forest: Forest


def parse_external_model(spec: EnsembleSpec, content: bytes) -> ExternalEnsemble:
    """Parse `content`, the file that `spec.model` names, and apply the spec's `columns` and `categories`."""
    model = _parse_file(spec, content)
    subject = f"The model of leaf block {spec.name!r}"
    columns = spec.columns or model.feature_names
    if len(columns) != model.feature_count:
        raise LeaffoldError(
            f"{subject} has {model.feature_count} inputs. Name each, in order, in the block's 'columns'."
        )
    if columns != model.feature_names and set(columns) == set(model.feature_names):
        raise LeaffoldError(f"{subject} names its inputs in another order than 'columns' does. Leave 'columns' out.")
    for name in spec.categories:
        if name not in columns:
            raise LeaffoldError(f"{subject} has no input {name!r}.{suggest_name(name, columns)}")

    file_categories = {columns[index]: categories for index, categories in model.categories.items()}
    if len(spec.categories.keys() - file_categories.keys()) < model.unmapped_categorical_count:
        raise LeaffoldError(
            f"{subject} does not fully record the categories of {model.unmapped_categorical_count} of its inputs. "
            "Give each one's values, in the order of their codes, in the block's 'categories'."
        )
    canonical_categories = {
        name: [values.canonicalize(category) or "" for category in categories]
        for name, categories in (file_categories | spec.categories).items()
    }
    encoder = Encoder(columns, canonical_categories)
    inputs = TreeInputs(columns, encoder, use_float64=model.use_float64, leaf_predictor=model.leaf_predictor)
    return ExternalEnsemble(inputs, model.forest)


def get_external_columns(external_models: Mapping[str, ExternalEnsemble]) -> list[str]:
    """Return the columns that any of the models reads."""
    return list(dict.fromkeys(name for model in external_models.values() for name in model.inputs.columns))


def format_error_prefix(spec: EnsembleSpec) -> str:
    """Return the start of every error message about a model file that cannot be read or parsed."""
    return f"Leaf block {spec.name!r} cannot use {spec.model}"


def _parse_file(spec: EnsembleSpec, content: bytes) -> ExternalModel:
    prefix = format_error_prefix(spec)
    library_name = next((name for name, library in LIBRARIES.items() if library.matches_format(content)), None)
    if library_name is None:
        raise LeaffoldError(
            f"{prefix}: it is not a whole model in a format that save_model writes "
            "(XGBoost JSON or UBJSON, LightGBM text, CatBoost cbm). Pickles are never read."
        )
    if spec.library not in (None, library_name):
        raise LeaffoldError(f"{prefix}: the block says {spec.library}, but {library_name} wrote the file.")
    try:
        return LIBRARIES[library_name].parse_model_file(content)
    except LeaffoldError:
        raise
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise LeaffoldError(f"{prefix} as a model from {library_name}: {error}") from error
