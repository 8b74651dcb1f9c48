"""The two backends that run a transformer: ONNX Runtime on the CPU, and PyTorch on the CPU or a GPU."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from leaffold.core.serialization import EmbeddedFile, serializable
from leaffold.core.transformers.libraries import LazyLoader, import_library
from leaffold.core.transformers.tokenizer import TokenBatch, make_batches

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession

# Maps a batch's [texts, tokens, hidden size] states to its [texts, width] vectors.
PoolFunction = Callable[[np.ndarray, TokenBatch], np.ndarray]
# A batch's `text_indices`, and its vectors.
EncodedBatch = tuple[np.ndarray, np.ndarray]

# On a CPU, batches that exceed the cache are no faster.
_MAX_ONNX_BATCH_TOKENS = 256
_MAX_TORCH_CPU_BATCH_TOKENS = 1024
_MAX_GPU_BATCH_TOKENS = 8192
_MAX_CPU_PADDING = 0.25
# These keys of config.json, and those that select an implementation, can make transformers download and run code.
_UNSAFE_CONFIG_KEYS = ("auto_map", "quantization_config", "transformers_weights")


@serializable("onnx_network", stored_names={"single_text_batches": "one_by_one"})
@dataclass
class OnnxNetwork(LazyLoader):
    """An ONNX graph. An external one may share quantization scales within a batch, so needs `single_text_batches`."""

    graph: EmbeddedFile
    single_text_batches: bool

    def encode_batches(self, token_ids: Sequence[np.ndarray], pool: PoolFunction) -> Iterator[EncodedBatch]:
        """Encode a batch per thread, which scales better than intra-op parallelism."""
        session = self._session
        input_names = [graph_input.name for graph_input in session.get_inputs()]
        output_name = session.get_outputs()[0].name

        def encode_batch(batch: TokenBatch) -> EncodedBatch:
            inputs = {
                "input_ids": batch.ids,
                "attention_mask": np.ones_like(batch.ids),
                "token_type_ids": np.zeros_like(batch.ids),
            }
            outputs = session.run([output_name], {name: inputs[name] for name in input_names if name in inputs})
            return batch.text_indices, pool(outputs[0], batch)

        max_tokens = 1 if self.single_text_batches else _MAX_ONNX_BATCH_TOKENS
        # Arrow's CPU count follows OMP_NUM_THREADS, which Spark sets to spark.task.cpus.
        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            yield from executor.map(encode_batch, make_batches(token_ids, max_tokens))

    @cached_property
    def _session(self) -> "InferenceSession":
        runtime = import_library("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        # A higher level fuses SkipLayerNormalization, which is slower than the operators that it replaces.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        return runtime.InferenceSession(self.graph.content, options, providers=["CPUExecutionProvider"])


@serializable("torch_network")
@dataclass
class TorchNetwork(LazyLoader):
    """A transformers model, stored as its config.json and a safetensors file."""

    config: EmbeddedFile
    weights: EmbeddedFile

    def encode_batches(self, token_ids: Sequence[np.ndarray], pool: PoolFunction) -> Iterator[EncodedBatch]:
        for batch in self.make_batches(token_ids):
            with import_library("torch").no_grad():
                hidden_states = self.compute_hidden_states(self.module, batch).cpu().numpy()
            yield batch.text_indices, pool(hidden_states, batch)

    def make_batches(self, token_ids: Sequence[np.ndarray]) -> Iterator[TokenBatch]:
        if self.module.device.type == "cpu":
            return make_batches(token_ids, _MAX_TORCH_CPU_BATCH_TOKENS, _MAX_CPU_PADDING)
        # On a GPU, another forward pass costs more than any padding, so a fine-tuning step is not split by length.
        return make_batches(token_ids, _MAX_GPU_BATCH_TOKENS, max_padding=1)

    def compute_hidden_states(self, module: "torch.nn.Module", batch: TokenBatch) -> "torch.Tensor":
        """Return the [texts, tokens, hidden size] output of `module`, which is `self.module` or a copy of it."""
        return module(input_ids=self.to_tensor(batch.ids), attention_mask=self.to_tensor(batch.mask).long())[0]

    def to_tensor(self, array: np.ndarray) -> "torch.Tensor":
        """Copy `array` to the network's device."""
        return import_library("torch").tensor(array, device=self.module.device)

    def copy_module(self, replacements: Mapping[str, "torch.nn.Parameter"] = {}) -> "torch.nn.Module":
        """Return a copy of `module` that shares its parameters, except for those named in `replacements`.

        Threads and successive Spark tasks share `module`, so adapters are applied only to copies.
        """
        memo = {id(parameter): replacements.get(name, parameter) for name, parameter in self.module.named_parameters()}
        return copy.deepcopy(self.module, memo)

    @cached_property
    def merged_modules(self) -> dict[str, "torch.nn.Module"]:
        """The cache of `adapters.predict_margins`: copies of `module` with an adapter merged into their weights."""
        return {}

    @cached_property
    def module(self) -> Any:
        """The frozen float32 `PreTrainedModel`, in evaluation mode."""
        torch = import_library("torch")
        config = parse_model_config(self.config.content)
        model_class = import_library("transformers").MODEL_MAPPING[type(config)]
        weights = import_library("safetensors.torch").load(self.weights.content)
        module = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
        return module.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)


def parse_model_config(content: bytes) -> Any:
    """Parse config.json into the `PretrainedConfig` of an architecture that transformers itself implements."""
    transformers = import_library("transformers")
    transformers.logging.disable_progress_bar()
    return transformers.AutoConfig.for_model(**json.loads(content, object_hook=_drop_unsafe_keys))


def _drop_unsafe_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _UNSAFE_CONFIG_KEYS and "implem" not in key}
