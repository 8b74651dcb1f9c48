"""Small pretrained transformers for the tests."""

import pytest

from leaffold.config.language_model import LanguageModelConfig
from leaffold.core.transformers.libraries import import_library
from leaffold.io.huggingface import pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Runs small, but the fabric is lovely.",
    "",
    "  spaces around  ",
    "Ünïcödé, 中文 and 🙂",
    "no",
    "ok",
    "The quick brown fox jumps over the lazy dog. " * 80,
]
MODEL_FAMILIES = ["bert", "distilbert", "roberta", "modernbert", "mpnet"]


def require_language_extra():
    for module in ("onnx", "torch", "transformers", "peft", "sentence_transformers"):
        pytest.importorskip(module)


def load_test_transformer(name, **settings):
    return pretrained.load_transformer(LanguageModelConfig(name=str(name), **settings))


def load_minilm_tokenizer():
    return import_library("transformers").AutoTokenizer.from_pretrained(_locate_minilm())


def save_shallow_minilm(directory):
    """Save MiniLM's first layer, which trains six times as fast as the full model, and return the directory."""
    model = import_library("transformers").AutoModel.from_pretrained(_locate_minilm(), num_hidden_layers=1)
    model.save_pretrained(directory)
    load_minilm_tokenizer().save_pretrained(directory)
    return str(directory)


def save_random_model(directory, family):
    """Save and return a tiny masked language model. Its checkpoint has an unused head, and no pooler."""
    torch = import_library("torch")
    transformers = import_library("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 40}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 64
    config = transformers.AutoConfig.for_model(family, vocab_size=30522, pad_token_id=1, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            torch.nn.init.normal_(parameter, mean=0 if name.endswith("bias") else 1, std=0.2)
    model.save_pretrained(directory)
    load_minilm_tokenizer().save_pretrained(directory)
    return model


def _locate_minilm():
    return pretrained.locate_model(LanguageModelConfig(name=MINILM))
