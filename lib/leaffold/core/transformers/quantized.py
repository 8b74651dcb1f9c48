"""A BERT-like encoder as an ONNX graph with int8 matrix multiplication.

Standard dynamic quantization computes one scale per batch, so a text's vector would depend on the other texts. This
graph computes a scale per token. It takes no attention mask, so the texts of a batch must have equal lengths.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

_CONTRIB_DOMAIN = "com.microsoft"
# Without VNNI, x86 adds pairs of products in 16 bits. Weights within this bound cannot overflow that sum.
_MAX_QUANTIZED_WEIGHT = 64
_MAX_QUANTIZED_ACTIVATION = 127


@dataclass(frozen=True)
class _LayerNames:
    """The module names of an encoder layer in the state dict. `prefix` is formatted with the layer's index."""

    prefix: str
    query_key_value: tuple[str, str, str]
    attention_output: str
    attention_norm: str
    feed_forward_input: str
    feed_forward_output: str
    feed_forward_norm: str


_BERT_NAMES = _LayerNames(
    prefix="encoder.layer.{}.",
    query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    feed_forward_input="intermediate.dense",
    feed_forward_output="output.dense",
    feed_forward_norm="output.LayerNorm",
)
_DISTILBERT_NAMES = _LayerNames(
    prefix="transformer.layer.{}.",
    query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    feed_forward_input="ffn.lin1",
    feed_forward_output="ffn.lin2",
    feed_forward_norm="output_layer_norm",
)
_NAMES_BY_MODEL_TYPE = {
    "bert": _BERT_NAMES,
    "roberta": _BERT_NAMES,
    "xlm-roberta": _BERT_NAMES,
    "distilbert": _DISTILBERT_NAMES,
}


def supports_architecture(config: Any) -> bool:
    """Return whether `build_quantized_graph` reproduces the model of this transformers config."""
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", "")
    return (
        config.model_type in _NAMES_BY_MODEL_TYPE
        and activation.startswith("gelu")
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and not getattr(config, "is_decoder", False)
    )


def build_quantized_graph(config: Any, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return the ONNX model of a transformers config and state dict. It maps `input_ids` to the hidden states."""
    names = _NAMES_BY_MODEL_TYPE[config.model_type]
    builder = _GraphBuilder(weights, getattr(config, "layer_norm_eps", 1e-12))
    first_position = config.pad_token_id + 1 if "roberta" in config.model_type else 0
    states = builder.add_embeddings(first_position)
    for layer_index in range(config.num_hidden_layers):
        builder.prefix = names.prefix.format(layer_index)
        attention = builder.add_node(
            "MultiHeadAttention",
            *builder.add_matmuls(states, *names.query_key_value),
            builder.get_biases(*names.query_key_value),
            num_heads=config.num_attention_heads,
            domain=_CONTRIB_DOMAIN,
        )
        states = builder.add_residual(states, attention, names.attention_output, names.attention_norm)
        activations = builder.add_node(
            "FastGelu",
            *builder.add_matmuls(states, names.feed_forward_input),
            builder.get_biases(names.feed_forward_input),
            domain=_CONTRIB_DOMAIN,
        )
        states = builder.add_residual(states, activations, names.feed_forward_output, names.feed_forward_norm)
    graph_input = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])
    graph_output = helper.make_tensor_value_info(states, TensorProto.FLOAT, ["texts", "tokens", config.hidden_size])
    graph = helper.make_graph(builder.nodes, "encoder", [graph_input], [graph_output], builder.initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


class _GraphBuilder:
    """Each `add_` method appends nodes and returns the name of their output. Module names are relative to `prefix`."""

    def __init__(self, weights: Mapping[str, np.ndarray], epsilon: float):
        self.weights = weights
        self.epsilon = epsilon
        self.prefix = "embeddings."
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Each of `inputs` is the name of a tensor, or a constant."""
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output_name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_embeddings(self, first_position: int) -> str:
        position_table = self._get_weight("position_embeddings")[first_position:]
        if f"{self.prefix}token_type_embeddings.weight" in self.weights:
            position_table = position_table + self._get_weight("token_type_embeddings")[0]
        float16_words = self.add_node("Gather", self._get_weight("word_embeddings").astype(np.float16), "input_ids")
        token_count = self.add_node("Shape", "input_ids", start=1)
        positions = self.add_node("Slice", position_table, np.zeros(1, np.int64), token_count)
        words = self.add_node("Cast", float16_words, to=TensorProto.FLOAT)
        return self._add_layer_norm(self.add_node("Add", words, positions), "LayerNorm")

    def add_matmuls(self, states: str, *linear_names: str) -> list[str]:
        """Quantize `states` once, and multiply them by the weight of each linear layer, without its bias."""
        max_magnitudes = self.add_node("ReduceMax", self.add_node("Abs", states), axes=[-1])
        token_scales = self.add_node("Max", max_magnitudes, np.float32(1e-12))
        scaled_states = self.add_node("Mul", states, self.add_node("Reciprocal", token_scales))
        scale = np.float32(1 / _MAX_QUANTIZED_ACTIVATION)
        zero_point = np.uint8(128)
        quantized_states = self.add_node("QuantizeLinear", scaled_states, scale, zero_point)
        output_names = []
        for weight in map(self._get_weight, linear_names):
            weight_scales = np.abs(weight).max(axis=1).clip(1e-12) / np.float32(_MAX_QUANTIZED_WEIGHT)
            quantized_weight = np.round(weight.T / weight_scales).astype(np.int8)
            operands = (quantized_states, quantized_weight, scale, weight_scales, zero_point)
            product = self.add_node("MatMulIntegerToFloat", *operands, domain=_CONTRIB_DOMAIN)
            output_names.append(self.add_node("Mul", product, token_scales))
        return output_names

    def add_residual(self, states: str, branch: str, linear_name: str, norm_name: str) -> str:
        """Compute `norm(states + linear(branch))`."""
        update = self.add_node("Add", *self.add_matmuls(branch, linear_name), self.get_biases(linear_name))
        return self._add_layer_norm(self.add_node("Add", states, update), norm_name)

    def get_biases(self, *module_names: str) -> np.ndarray:
        """Return the modules' biases, concatenated."""
        return np.concatenate([self.weights[f"{self.prefix}{name}.bias"] for name in module_names])

    def _get_weight(self, module_name: str) -> np.ndarray:
        return self.weights[f"{self.prefix}{module_name}.weight"]

    def _add_layer_norm(self, states: str, norm_name: str) -> str:
        weight = self._get_weight(norm_name)
        return self.add_node("LayerNormalization", states, weight, self.get_biases(norm_name), epsilon=self.epsilon)

    def _add_initializer(self, value: np.ndarray | np.generic) -> str:
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name
