"""A model's prompt, maximum length and pooling, from its sentence-transformers files.

sentence-transformers loads each module. `SentenceTransformer` itself is not used: it cannot open a model that has only
an ONNX graph without Optimum, it would load the weights a second time from the unfiltered config.json, and it falls
back to unpickling pytorch_model.bin. The module list and the prompts have no other reader, so they are read as JSON.

The library takes one to two seconds to import, so it is imported only for a model that has such files.
"""

import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.pooling import POOLING_MODES, Pooling, Projection
from leaffold.core.transformers.tokenizer import TransformerTokenizer

# Attention is quadratic in the length, so longer inputs need an explicit `max_tokens`.
_MAX_DEFAULT_TOKENS = 512
# These families document their classification prompt only in their model cards.
_PROMPT_BY_NAME_PATTERN = {
    r"\be5-(small|base|large)(?!.*instruct)": "query: ",
    r"\b(nomic|modernbert)-embed": "classification: ",
}


def get_prompt(directory: Path, model_name: str) -> str:
    """Return the default prompt, else the one named "classification", else that of the model's family, else ""."""
    config = _read_json(directory / "config_sentence_transformers.json")
    prompts = {name.lower(): prompt for name, prompt in (config.get("prompts") or {}).items()}
    prompt_name = config.get("default_prompt_name") or "classification"
    if prompt := prompts.get(prompt_name.lower()):
        return prompt
    for pattern, prompt in _PROMPT_BY_NAME_PATTERN.items():
        if re.search(pattern, model_name.lower()):
            return prompt
    return ""


def get_max_length(directory: Path, tokenizer_max_length: int | None, position_count: int) -> int:
    """Return the default token limit. `position_count` is the longest input that the network accepts."""
    configured_length = _load_transformer_config(directory).get("max_seq_length")
    return min(configured_length or tokenizer_max_length or position_count, position_count, _MAX_DEFAULT_TOKENS)


def uses_lower_case(directory: Path) -> bool:
    return bool(_load_transformer_config(directory).get("do_lower_case"))


def load_pooling(directory: Path, tokenizer: TransformerTokenizer) -> Pooling:
    """Return the model's pooling, or mean pooling without modules.json. Raise ValueError for an unsupported module."""
    pooling = Pooling()
    for entry in _read_json(directory / "modules.json"):
        if not entry["type"].startswith("sentence_transformers."):
            raise ValueError(f"its module {entry['type']} needs custom code")
        class_name = entry["type"].rpartition(".")[2]
        module_directory = directory / entry["path"]
        if class_name == "Pooling":
            module = _import_modules().Pooling.load(str(module_directory), local_files_only=True)
            pooling.modes = _get_pooling_modes(module.pooling_mode)
            pooling.prompt_length = 0 if module.include_prompt else tokenizer.count_prefix_tokens()
        elif class_name == "Dense" and not pooling.unit_length:
            pooling.projections.append(_load_projection(module_directory))
        elif class_name == "Normalize":
            pooling.unit_length = True
        elif class_name != "Transformer":
            raise ValueError(f"its {class_name} module is not supported")
    return pooling


def _get_pooling_modes(pooling_mode: str | tuple[str, ...]) -> list[str]:
    modes = [pooling_mode] if isinstance(pooling_mode, str) else list(pooling_mode)
    if not set(modes) <= set(POOLING_MODES):
        raise ValueError(f"its pooling, {modes}, is not supported")
    return modes


def _load_projection(module_directory: Path) -> Projection:
    dense_class = _import_modules().Dense
    # Validate first: `Dense.load` imports the activation that the config names, and unpickles pytorch_model.bin.
    config = dense_class.load_config(str(module_directory), local_files_only=True)
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity") or config.get("use_residual"):
        raise ValueError("its Dense module is not supported: it must use Tanh or Identity, and no residual")
    if not (module_directory / "model.safetensors").is_file():
        raise ValueError("its Dense module has no model.safetensors, and pickled weights are not read")
    linear = dense_class.load(str(module_directory), local_files_only=True, trust_remote_code=False).linear
    matrix = linear.weight.detach().numpy()
    bias = np.zeros(len(matrix), np.float32) if linear.bias is None else linear.bias.detach().numpy()
    return Projection(matrix, bias, tanh=activation == "Tanh")


def _load_transformer_config(directory: Path) -> dict[str, Any]:
    if not (directory / "sentence_bert_config.json").is_file():
        return {}
    return _import_modules().Transformer.load_config(str(directory), local_files_only=True)


def _import_modules() -> ModuleType:
    return import_library("sentence_transformers.sentence_transformer.modules")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
