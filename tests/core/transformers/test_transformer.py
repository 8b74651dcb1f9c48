import copy
import json
import shutil

import numpy as np
import pytest
from language_models import (
    MINILM,
    MODEL_FAMILIES,
    TEXTS,
    load_minilm_tokenizer,
    load_test_transformer,
    require_language_extra,
    save_random_model,
    save_shallow_minilm,
)

from leaffold.core import serialization
from leaffold.core.transformers.pooling import POOLING_MODES
from leaffold.core.transformers.tokenizer import make_batches
from leaffold.errors import LeaffoldError
from leaffold.io.huggingface import sbert_config

require_language_extra()
sentence_transformers = pytest.importorskip("sentence_transformers")
sbert_modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")


@pytest.fixture(scope="module")
def shallow_minilm(tmp_path_factory):
    return save_shallow_minilm(tmp_path_factory.mktemp("shallow"))


@pytest.fixture
def model_directory(shallow_minilm, tmp_path):
    """A copy of `shallow_minilm` that a test may modify."""
    return shutil.copytree(shallow_minilm, tmp_path / "model")


@pytest.fixture(scope="module")
def minilm_by_precision():
    return {precision: load_test_transformer(MINILM, precision=precision) for precision in ("auto", "float32")}


def compute_cosines(left, right):
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def encode_individually(transformer, texts):
    return np.vstack([transformer.encode([text]) for text in texts])


def test_vectors_match_sentence_transformers(minilm_by_precision):
    expected = sentence_transformers.SentenceTransformer(MINILM).encode(TEXTS)
    np.testing.assert_allclose(minilm_by_precision["float32"].encode(TEXTS), expected, atol=1e-5)
    assert minilm_by_precision["auto"].precision == "int8"
    assert compute_cosines(minilm_by_precision["auto"].encode(TEXTS), expected).min() > 0.97


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0), ("float32", 1e-6)])
def test_a_vector_does_not_depend_on_its_batch(minilm_by_precision, precision, tolerance):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["red", "torn", "love", "!", "seam"], random.integers(6))) for _ in range(40)]
    transformer = minilm_by_precision[precision]
    expected = encode_individually(transformer, texts)
    np.testing.assert_allclose(transformer.encode(texts), expected, rtol=0, atol=tolerance)


def test_equal_values_give_the_same_tokens(minilm_by_precision):
    zero_padded_ids, canonical_ids = minilm_by_precision["auto"].tokenizer.encode(["00501", "501"])
    np.testing.assert_array_equal(zero_padded_ids, canonical_ids)


def test_serialized_and_copied_transformers_give_the_same_vectors(minilm_by_precision):
    for transformer in minilm_by_precision.values():
        expected = transformer.encode(TEXTS[:3])
        for restored in (serialization.deserialize(serialization.serialize(transformer)), copy.deepcopy(transformer)):
            np.testing.assert_array_equal(restored.encode(TEXTS[:3]), expected)


def test_truncation_starts_one_token_past_the_limit(minilm_by_precision):
    tokenizer = minilm_by_precision["auto"].tokenizer
    assert [tokenizer.is_truncated("word " * count) for count in (0, 254, 255, 10**6)] == [False, False, True, True]
    assert len(tokenizer.encode(["word " * 10**6])[0]) == 256


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_prefix_and_projection_follow_the_models_files(shallow_minilm, tmp_path, include_prompt):
    modules = [
        sbert_modules.Transformer(shallow_minilm, max_seq_length=24),
        sbert_modules.Pooling(384, POOLING_MODES, include_prompt=include_prompt),
    ]
    if include_prompt:
        modules += [sbert_modules.Dense(384 * len(POOLING_MODES), 16), sbert_modules.Normalize()]
    model = sentence_transformers.SentenceTransformer(
        modules=modules, prompts={"query": "find this: ", "topic": "what it is about: "}, default_prompt_name="topic"
    )
    model.save(str(tmp_path), create_model_card=False)
    actual = load_test_transformer(tmp_path, precision="float32").encode(TEXTS)
    np.testing.assert_allclose(actual, model.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    ("module_type", "dense_options", "message"),
    [
        ("sentence_transformers.models.Dense", {}, "pickled weights are not read"),
        ("sentence_transformers.models.Dense", {"use_residual": True}, "Dense module is not supported"),
        ("sentence_transformers.models.LSTM", {}, "LSTM module is not supported"),
        ("custom.Dense", {}, "needs custom code"),
    ],
)
def test_an_unsupported_module_is_rejected(model_directory, module_type, dense_options, message):
    module_directory = model_directory / "1_Module"
    module_directory.mkdir()
    sbert_modules.Dense(384, 4, **dense_options).save(str(module_directory), safe_serialization=False)
    (model_directory / "modules.json").write_text(json.dumps([{"type": module_type, "path": module_directory.name}]))
    with pytest.raises(LeaffoldError, match=message):
        load_test_transformer(model_directory)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("intfloat/multilingual-e5-base", "query: "), ("intfloat/e5-large-instruct", ""), ("org/bge-small", "")],
)
def test_a_model_card_prompt_is_inferred_from_the_name(tmp_path, name, expected):
    assert sbert_config.get_prompt(tmp_path, name) == expected


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_each_family_gives_the_mean_of_its_hidden_states(tmp_path, family):
    import torch

    model = save_random_model(tmp_path, family)
    float32 = load_test_transformer(tmp_path, precision="float32")
    automatic = load_test_transformer(tmp_path)

    token_ids = load_minilm_tokenizer()(TEXTS, truncation=True, max_length=float32.tokenizer.max_length)["input_ids"]
    hidden_states = [model.base_model(torch.tensor([ids]))[0][0] for ids in token_ids]
    expected = np.array([states.mean(0).detach().numpy() for states in hidden_states])
    np.testing.assert_allclose(float32.encode(TEXTS), expected, atol=1e-4)
    assert automatic.precision == ("float32" if family in ("modernbert", "mpnet") else "int8")
    assert compute_cosines(automatic.encode(TEXTS), expected).min() > 0.999
    reloaded = load_test_transformer(tmp_path, precision="float32")
    assert serialization.serialize(reloaded) == serialization.serialize(float32)


def test_a_model_with_high_quantization_error_stays_in_float32(shallow_minilm, model_directory):
    from safetensors.numpy import load_file, save_file

    weights = load_file(model_directory / "model.safetensors")
    # One huge activation with no effect on the output makes all other activations quantize to zero.
    weights["encoder.layer.0.intermediate.dense.bias"][0] = 1e5
    weights["encoder.layer.0.output.dense.weight"][:, 0] = 0
    save_file(weights, model_directory / "model.safetensors")
    assert load_test_transformer(shallow_minilm).precision == "int8"
    assert load_test_transformer(model_directory).precision == "float32"


def test_an_external_onnx_graph_gets_one_text_per_batch(shallow_minilm, model_directory):
    import onnx

    quantized = load_test_transformer(shallow_minilm)
    model = onnx.load_from_string(quantized.network.graph.content)
    for node in model.graph.node:
        # Without its axes, the whole batch shares one scale, as in standard dynamic quantization.
        if node.op_type == "ReduceMax":
            del node.attribute[:]
    (model_directory / "model.safetensors").unlink()
    onnx.save(model, model_directory / "model.onnx")

    external = load_test_transformer(model_directory)
    texts = ["no", "ok", "yes", "!"]
    np.testing.assert_array_equal(external.encode(texts), encode_individually(external, texts))
    assert compute_cosines(external.encode(texts), quantized.encode(texts)).min() > 0.95
    with pytest.raises(LeaffoldError, match="fine-tuning needs"):
        load_test_transformer(model_directory, mode="finetune")


def test_custom_code_in_the_model_directory_is_not_run(shallow_minilm, model_directory, tmp_path):
    marker_path = tmp_path / "ran"
    (model_directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text()) | {"auto_map": {"AutoModel": "custom.Model"}}
    config_path.write_text(json.dumps(config))
    expected = load_test_transformer(shallow_minilm).encode(["a"])
    np.testing.assert_array_equal(load_test_transformer(model_directory).encode(["a"]), expected)
    config_path.write_text(json.dumps(config | {"model_type": "custom"}))
    with pytest.raises(LeaffoldError, match="cannot be used"):
        load_test_transformer(model_directory)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"), "Pickled weights"),
        (lambda path: (path / "model.safetensors").write_bytes(b"truncated"), "cannot be used"),
        (lambda path: (path / "tokenizer.json").unlink(), "cannot be used"),
        (shutil.rmtree, "neither a directory nor"),
    ],
)
def test_a_corrupt_model_directory_gives_a_one_line_error(model_directory, corrupt, message):
    corrupt(model_directory)
    with pytest.raises(LeaffoldError, match=message) as error_info:
        load_test_transformer(model_directory)
    assert "\n" not in str(error_info.value)


def test_max_tokens_above_the_position_count_is_rejected(shallow_minilm):
    with pytest.raises(LeaffoldError, match="at most 512 tokens"):
        load_test_transformer(shallow_minilm, max_tokens=513)


@pytest.mark.parametrize("max_padding", [0, 0.25, 1])
def test_batches_hold_every_text_once_within_their_limits(max_padding):
    token_ids = [np.arange(length) + 1 for length in np.random.default_rng(1).integers(1, 80, 300)]
    batches = list(make_batches(token_ids, max_tokens=64, max_padding=max_padding))
    assert sorted(np.concatenate([batch.text_indices for batch in batches])) == list(range(len(token_ids)))
    for batch in batches:
        assert batch.ids.size <= 64 or len(batch.ids) == 1
        assert batch.mask.mean(axis=1).min() >= 1 - max_padding
        expected = np.concatenate([token_ids[index] for index in batch.text_indices])
        np.testing.assert_array_equal(batch.ids[batch.mask], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("intfloat/e5-small-v2", "query: "),
        ("distilbert/distilbert-base-uncased", ""),
        ("answerdotai/ModernBERT-base", ""),
    ],
)
def test_other_published_models_match_sentence_transformers(name, prompt):
    texts = TEXTS[:-1]
    expected = sentence_transformers.SentenceTransformer(name).encode(texts, prompt=prompt)
    np.testing.assert_allclose(load_test_transformer(name, precision="float32").encode(texts), expected, atol=1e-3)
    assert compute_cosines(load_test_transformer(name).encode(texts), expected).min() > 0.97
