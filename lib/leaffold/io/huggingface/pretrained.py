"""Downloading a pretrained model and loading it as a `Transformer`. Only the driver does this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from leaffold.config.language_model import LanguageModelConfig
from leaffold.core.serialization import EmbeddedFile
from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.networks import OnnxNetwork, TorchNetwork, parse_model_config
from leaffold.core.transformers.tokenizer import TransformerTokenizer
from leaffold.core.transformers.transformer import Transformer
from leaffold.errors import LeaffoldError, get_first_line
from leaffold.io.huggingface import sbert_config

_WEIGHTS_PATTERN = "model*.safetensors"
_DOWNLOAD_PATTERNS = ["*.json", "vocab.txt", "merges.txt", "*.model", _WEIGHTS_PATTERN, "*_Dense/model.safetensors"]
_ONNX_PATHS = ["model.onnx", "onnx/model.onnx"]
_EMBEDDED_ONNX_PATH = "language/encoder.onnx"
# The weights must fit in one Spark broadcast, or one ONNX protobuf message.
_MAX_WEIGHT_BYTES = 1900 * 2**20
# Dissimilar texts, on which the int8 vectors are compared with the float32 ones.
_PROBE_TEXTS = [
    "Arrived two days late, and the box was crushed. The lamp itself works and looks better than in the photo.",
    "Sunny 2BR near the park!!",
    "The committee will publish its annual budget on 14 March, after a review of last year's accounts.",
    "lol no way, that's awesome",
    "How do I reset my password? The link in the e-mail has expired.",
    "Preheat the oven, then whisk three eggs with sugar until pale.",
]
_MAX_QUANTIZATION_ERROR = 0.03


def locate_model(config: LanguageModelConfig) -> Path | None:
    """Return the model's directory, downloading it unless it is local or cached. None if `config.name` is unset."""
    if not config.name:
        return None
    hub = import_library("huggingface_hub")
    directory = Path(config.name).expanduser()
    if not directory.is_dir():
        try:
            snapshot = hub.snapshot_download(config.name, revision=config.revision, allow_patterns=_DOWNLOAD_PATTERNS)
            directory = Path(snapshot)
            if not _has_safetensors(directory):
                hub.snapshot_download(config.name, revision=config.revision, allow_patterns=_ONNX_PATHS)
        except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
            raise LeaffoldError(
                f"language_model.name is {config.name!r}, which is neither a directory nor a model that could be "
                f"fetched from Hugging Face: {_format_error(error)}"
            ) from None
    has_weights = _has_safetensors(directory) or _find_onnx_file(directory)
    if not has_weights or not (directory / "config.json").is_file():
        raise LeaffoldError(
            f"The language model {config.name!r} needs config.json, and model.safetensors or model.onnx. "
            "Pickled weights, such as pytorch_model.bin, can run code and are not read."
        )
    return directory


def load_transformer(config: LanguageModelConfig, has_gpus: bool = False) -> Transformer:
    """Load the model `config.name`, and test it on a few texts. With `has_gpus`, precision "auto" means float32."""
    directory = locate_model(config)
    assert directory
    try:
        with _suppress_transformers_warnings():
            return _read_transformer(directory, config, has_gpus)
    except LeaffoldError:
        raise
    except Exception as error:  # Several libraries read these files, and their errors share no base class.
        raise LeaffoldError(f"The language model {config.name!r} cannot be used: {_format_error(error)}") from error


def _read_transformer(directory: Path, config: LanguageModelConfig, has_gpus: bool) -> Transformer:
    config_file = EmbeddedFile("language/config.json", (directory / "config.json").read_bytes())
    model_config = parse_model_config(config_file.content)
    if getattr(model_config, "is_encoder_decoder", False):
        raise ValueError(f"{model_config.model_type} has a decoder; choose an encoder, such as BERT")
    tokenizer = _read_tokenizer(directory, model_config, config)
    pooling = sbert_config.load_pooling(directory, tokenizer)
    network: OnnxNetwork | TorchNetwork
    if _has_safetensors(directory):
        network = TorchNetwork(config_file, _read_weights(directory, model_config))
    elif config.mode == "finetune":
        raise ValueError("fine-tuning needs model.safetensors, and it has only an ONNX graph")
    else:
        network = _read_onnx_network(directory)
    _, vectors = next(network.encode_batches(tokenizer.encode([""]), pooling.pool))
    transformer = Transformer(tokenizer, network, pooling, width=vectors.shape[1])
    if config.mode == "finetune" or config.precision == "float32" or (config.precision == "auto" and has_gpus):
        return transformer
    quantized = _quantize_transformer(transformer, model_config)
    if config.precision == "int8":
        if not quantized:
            raise ValueError("int8 takes the safetensors of a BERT, DistilBERT or RoBERTa; leave precision at auto")
        return quantized
    if quantized and _measure_quantization_error(quantized, transformer) <= _MAX_QUANTIZATION_ERROR:
        return quantized
    return transformer


def _read_tokenizer(directory: Path, model_config: Any, config: LanguageModelConfig) -> TransformerTokenizer:
    tokenizer = import_library("transformers").AutoTokenizer.from_pretrained(
        directory, config=model_config, trust_remote_code=False
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    position_count = getattr(model_config, "max_position_embeddings", 512)
    # These families number positions from the padding token's id + 1.
    if any(family in model_config.model_type for family in ("roberta", "mpnet", "camembert")):
        position_count -= 2
    if config.max_tokens and config.max_tokens > position_count:
        raise ValueError(f"it reads at most {position_count} tokens, and max_tokens is {config.max_tokens}")
    max_length = config.max_tokens or sbert_config.get_max_length(directory, tokenizer.model_max_length, position_count)
    return TransformerTokenizer(
        tokenizer=EmbeddedFile("language/tokenizer.json", tokenizer.backend_tokenizer.to_str().encode()),
        prefix=sbert_config.get_prompt(directory, config.name or "") if config.prefix is None else config.prefix,
        lower_case=sbert_config.uses_lower_case(directory),
        max_length=max_length,
        normalizes_text=True,
    )


def _read_onnx_network(directory: Path) -> OnnxNetwork:
    path = _find_onnx_file(directory)
    assert path
    return OnnxNetwork(EmbeddedFile(_EMBEDDED_ONNX_PATH, path.read_bytes()), single_text_batches=True)


def _read_weights(directory: Path, model_config: Any) -> EmbeddedFile:
    """Return the base model's weights, without any task head, as one safetensors file."""
    byte_count = sum(path.stat().st_size for path in directory.glob(_WEIGHTS_PATTERN))
    if byte_count > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"its weights take {byte_count / 2**20:,.0f} MiB, and the limit is {_MAX_WEIGHT_BYTES / 2**20:,.0f}"
        )
    model_class = import_library("transformers").MODEL_MAPPING[type(model_config)]
    module, loading_info = model_class.from_pretrained(
        directory, config=model_config, use_safetensors=True, dtype="auto", output_loading_info=True
    )
    missing_keys = loading_info["missing_keys"]
    if required_keys := sorted(name for name in missing_keys if not name.startswith("pooler.")):
        raise ValueError(f"it is not a plain {model_config.model_type}, since its weights lack {required_keys[0]}")
    # The pooler is unused. If it is missing, its random initialization would change the model's digest on every load.
    weights = {
        name: tensor.new_zeros(tensor.shape) if name in missing_keys else tensor.contiguous()
        for name, tensor in module.state_dict().items()
    }
    return EmbeddedFile("language/encoder.safetensors", import_library("safetensors.torch").save(weights))


def _quantize_transformer(transformer: Transformer, model_config: Any) -> Transformer | None:
    """Return the int8 version of `transformer`, or None if its architecture or backend has none."""
    # `quantized` imports onnx, which is optional.
    import_library("onnx")
    from leaffold.core.transformers.quantized import build_quantized_graph, supports_architecture

    if not isinstance(transformer.network, TorchNetwork) or not supports_architecture(model_config):
        return None
    weights = {name: tensor.cpu().numpy() for name, tensor in transformer.network.module.state_dict().items()}
    graph = EmbeddedFile(_EMBEDDED_ONNX_PATH, build_quantized_graph(model_config, weights))
    return replace(transformer, network=OnnxNetwork(graph, single_text_batches=False))


def _measure_quantization_error(quantized: Transformer, reference: Transformer) -> float:
    """Return the variance of the error on the probe texts, as a fraction of the variance of their vectors."""
    expected = reference.encode(_PROBE_TEXTS)
    errors = quantized.encode(_PROBE_TEXTS) - expected
    return float(errors.var(axis=0).sum() / expected.var(axis=0).sum())


def _has_safetensors(directory: Path) -> bool:
    return any(directory.glob(_WEIGHTS_PATTERN))


def _find_onnx_file(directory: Path) -> Path | None:
    return next((directory / path for path in _ONNX_PATHS if (directory / path).is_file()), None)


def _format_error(error: Exception) -> str:
    return get_first_line(error)[:200].rstrip(".") + "."


@contextmanager
def _suppress_transformers_warnings() -> Iterator[None]:
    """Hide the table of unused weights, such as those of a masked language modeling head."""
    logging = import_library("transformers").logging
    previous_level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(previous_level)
