"""Reading the model files that leaf blocks name in `model`."""

from leaffold.config.leaves import LeavesConfig
from leaffold.core.trees.external_model import ExternalEnsemble, format_error_prefix, parse_external_model
from leaffold.errors import LeaffoldError
from leaffold.io.storage import Location


def load_external_models(config: LeavesConfig) -> dict[str, ExternalEnsemble]:
    """Read and parse each block's `model`, a path or a URI. Return the models by block name."""
    models = {}
    for spec in config.expand_specs():
        if not spec.model:
            continue
        try:
            content = Location.parse(spec.model).read()
        except (OSError, ValueError) as error:
            raise LeaffoldError(f"{format_error_prefix(spec)}: {error}") from error
        models[spec.name] = parse_external_model(spec, content)
    return models
