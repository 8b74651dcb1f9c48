"""Fine-tuning by low-rank adaptation (LoRA).

Each linear layer of the transformer learns a low-rank update, and each text column a linear head. A fold's adapter is
a few megabytes beside one shared copy of the pretrained weights, so it is cheap to broadcast, checkpoint and save.
Training uses peft. Scoring merges the adapter into the weights, and does not need peft.

An adapter is stored as these tensors:

    <layer>.down    [input features, rank]                  peft's lora_A, transposed
    <layer>.up      [rank, output features]                 peft's lora_B, transposed
    heads           [text columns, hidden size, outputs]
    biases          [text columns, outputs]
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.runtime.forks import make_fork_safe
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.networks import TorchNetwork
from leaffold.core.transformers.tokenizer import TokenBatch
from leaffold.core.transformers.transformer import Transformer

if TYPE_CHECKING:
    import torch

# Tensors by the names above.
Adapter = dict[str, np.ndarray]

_HEADS = "heads"
_BIASES = "biases"
# peft's lora_alpha / r. Saved adapters depend on this value.
_LORA_SCALE = 2
_WARMUP_FRACTION = 0.1
_MAX_GRADIENT_NORM = 1.0
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@serializable(
    "language_training", stored_names={"update_count": "updates", "label_mean": "centre", "label_scale": "scale"}
)
@dataclass
class TrainingState:
    """A checkpoint of one model: its adapter, and Adam's two `moments` in the same layout.

    The heads in `weights` predict `(y - label_mean) / label_scale`. For classification, those are 0 and 1.
    """

    weights: Adapter
    moments: list[Adapter]
    update_count: int
    label_mean: float
    label_scale: float

    def export_adapter(self) -> Adapter:
        """Return the adapter for scoring, whose heads give margins on the label's original scale."""
        heads = self.weights[_HEADS].astype(np.float64) * self.label_scale
        biases = self.weights[_BIASES].astype(np.float64) * self.label_scale + self.label_mean
        return self.weights | {_HEADS: heads, _BIASES: biases}


@dataclass
class TrainingBatch:
    """The rows of one optimizer step. `step_index` counts from the start of the first epoch."""

    step_index: int
    texts: pa.Table
    y: np.ndarray
    weight: np.ndarray


def initialize_training(
    transformer: Transformer, column_count: int, target: Target, y: np.ndarray, rank: int, seed: int
) -> TrainingState:
    """Return the state of a model that predicts the mean of `y`, a sample of its training labels."""
    module = _get_network(transformer).module
    random = np.random.default_rng(seed)
    weights = {}
    # This is peft's default distribution, drawn from `seed` so that it depends on neither the device nor global state.
    for name, layer in module.named_modules():
        if isinstance(layer, import_library("torch").nn.Linear) and not name.startswith("pooler"):
            weights[f"{name}.down"] = random.uniform(-1, 1, (layer.in_features, rank)) / np.sqrt(layer.in_features)
            weights[f"{name}.up"] = np.zeros((rank, layer.out_features))
    weights[_HEADS] = np.zeros((column_count, module.config.hidden_size, target.output_count))
    weights[_BIASES] = np.zeros((column_count, target.output_count))
    label_mean = 0.0
    label_scale = 1.0
    if target.task.is_classification:
        class_counts = target.to_expected_scores(y).sum(axis=0, keepdims=True)
        weights[_BIASES] += target.task.to_margins((class_counts + 1) / (len(y) + len(target.classes)))
    elif len(y):
        label_mean = float(y.mean())
        label_scale = float(y.std()) or 1.0
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    moments = [{name: np.zeros_like(array) for name, array in weights.items()} for _ in _ADAM_MOMENTS]
    return TrainingState(weights, moments, update_count=0, label_mean=label_mean, label_scale=label_scale)


def train_adapter(
    transformer: Transformer,
    state: TrainingState,
    batches: Iterable[TrainingBatch],
    target: Target,
    learning_rate: float,
    step_count: int,
) -> TrainingState:
    """Continue from `state` through `batches`, which are part of a schedule of `step_count` steps.

    Dropout is off, so training is deterministic, and stopping and resuming does not change the result.
    """
    torch = import_library("torch")
    network = _get_network(transformer)
    module, parameters = _create_lora_module(network, state.weights)
    optimizer = _restore_optimizer(network, parameters, state, learning_rate)
    scheduler = None
    update_count = state.update_count
    for batch in batches:
        scheduler = scheduler or _create_scheduler(optimizer, batch.step_index, step_count)
        # A step that no row was assigned to has no batch, but still advances the schedule.
        while scheduler.last_epoch <= batch.step_index:
            scheduler.step()
        y = ((batch.y - state.label_mean) / state.label_scale).astype(np.float32)
        weight = batch.weight.astype(np.float32)
        for column_index, texts in enumerate(batch.texts.columns):
            token_ids = transformer.tokenizer.encode(values.to_texts(texts).to_pylist())
            for tokens in network.make_batches(token_ids):
                features = _compute_features(transformer, module, tokens)
                margins = features @ parameters[_HEADS][column_index] + parameters[_BIASES][column_index]
                losses = target.task.compute_torch_losses(margins, network.to_tensor(y[tokens.text_indices]))
                loss = target.task.loss_scale * losses @ network.to_tensor(weight[tokens.text_indices])
                loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), _MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        update_count += 1
    moments = [
        _export_tensors({name: optimizer.state[parameter][moment] for name, parameter in parameters.items()})
        for moment in _ADAM_MOMENTS
    ]
    return replace(state, weights=_export_tensors(parameters), moments=moments, update_count=update_count)


@make_fork_safe
def predict_margins(transformer: Transformer, adapter: Adapter, column_index: int, texts: Sequence[str]) -> np.ndarray:
    """Return the [texts, outputs] margins from the head of text column `column_index`."""
    network = _get_network(transformer)
    module = _get_merged_module(network, adapter)
    head = adapter[_HEADS][column_index]
    margins = np.empty((len(texts), head.shape[1]))
    for tokens in network.make_batches(transformer.tokenizer.encode(texts)):
        features = _compute_features(transformer, module, tokens).cpu().numpy()
        margins[tokens.text_indices] = features @ head + adapter[_BIASES][column_index]
    return margins


def _compute_features(transformer: Transformer, module: "torch.nn.Module", tokens: TokenBatch) -> "torch.Tensor":
    """Return the pooled hidden states, layer-normalized so that one learning rate suits the head of any model."""
    network = _get_network(transformer)
    token_weights = transformer.pooling.compute_token_weights(transformer.pooling.modes[0], tokens)
    hidden_states = network.compute_hidden_states(module, tokens)
    pooled = (network.to_tensor(token_weights.astype(np.float32))[:, None] @ hidden_states)[:, 0]
    return import_library("torch").nn.functional.layer_norm(pooled, pooled.shape[1:])


def _get_merged_module(network: TorchNetwork, adapter: Adapter) -> "torch.nn.Module":
    """Return `_merge_adapter`, cached for the latest adapter, since merging takes longer than scoring a few texts."""
    digest = hashlib.sha256(b"".join(adapter[name].tobytes() for name in sorted(adapter))).hexdigest()
    key = f"{network.module.device}:{digest}"
    module = network.merged_modules.get(key)
    if module is None:
        network.merged_modules.clear()
        module = _merge_adapter(network, adapter)
        network.merged_modules[key] = module
    return module


def _merge_adapter(network: TorchNetwork, adapter: Adapter) -> "torch.nn.Module":
    """Return a copy of the network whose weights include the low-rank updates."""
    torch = import_library("torch")
    merged_weights = {}
    for layer in _get_layer_names(adapter):
        lora_a = _import_tensor(network, adapter, f"{layer}.down")
        lora_b = _import_tensor(network, adapter, f"{layer}.up")
        merged = torch.addmm(network.module.get_parameter(f"{layer}.weight"), lora_b, lora_a, alpha=_LORA_SCALE)
        merged_weights[f"{layer}.weight"] = torch.nn.Parameter(merged, requires_grad=False)
    return network.copy_module(merged_weights)


def _create_lora_module(network: TorchNetwork, adapter: Adapter) -> tuple["torch.nn.Module", dict[str, "torch.Tensor"]]:
    """Return a copy of the network with peft's layers, and the trainable parameters by their names in `adapter`."""
    peft = import_library("peft")
    layers = _get_layer_names(adapter)
    rank = len(adapter[f"{layers[0]}.up"])
    config = peft.LoraConfig(r=rank, lora_alpha=_LORA_SCALE * rank, lora_dropout=0.0, target_modules=layers)
    module = peft.inject_adapter_in_model(config, network.copy_module(), adapter_name="default")
    parameters = {}
    for layer in layers:
        parameters[f"{layer}.down"] = module.get_parameter(f"{layer}.lora_A.default.weight")
        parameters[f"{layer}.up"] = module.get_parameter(f"{layer}.lora_B.default.weight")
    for name, parameter in parameters.items():
        parameter.data = _import_tensor(network, adapter, name)
    for name in (_HEADS, _BIASES):
        parameters[name] = _import_tensor(network, adapter, name).requires_grad_()
    return module, parameters


def _restore_optimizer(
    network: TorchNetwork, parameters: dict[str, "torch.Tensor"], state: TrainingState, learning_rate: float
) -> "torch.optim.Optimizer":
    torch = import_library("torch")
    # A scheduler that starts after step 0 reads `initial_lr`.
    group = {"params": list(parameters.values()), "initial_lr": learning_rate}
    optimizer = torch.optim.Adam([group], lr=learning_rate, foreach=True)
    for name, parameter in parameters.items():
        optimizer.state[parameter]["step"] = torch.tensor(float(state.update_count))
        for moment, arrays in zip(_ADAM_MOMENTS, state.moments, strict=True):
            optimizer.state[parameter][moment] = _import_tensor(network, arrays, name)
    return optimizer


def _create_scheduler(
    optimizer: "torch.optim.Optimizer", step_index: int, step_count: int
) -> "torch.optim.lr_scheduler.LRScheduler":
    """Return a linear warmup and decay, positioned at `step_index`.

    The schedule's rate is 0 at both ends, so it has one extra step, and its `last_epoch` is `step_index + 1`.
    """
    return import_library("transformers").get_linear_schedule_with_warmup(
        optimizer,
        num_warmup_steps=math.ceil(_WARMUP_FRACTION * step_count),
        num_training_steps=step_count + 1,
        last_epoch=step_index,
    )


def _import_tensor(network: TorchNetwork, arrays: Adapter, name: str) -> "torch.Tensor":
    return network.to_tensor(_convert_layout(name, arrays[name]))


def _export_tensors(tensors: dict[str, "torch.Tensor"]) -> Adapter:
    return {name: _convert_layout(name, tensor.detach().cpu().numpy()) for name, tensor in tensors.items()}


def _convert_layout(name: str, array: np.ndarray) -> np.ndarray:
    """Convert between the stored layout and peft's, in either direction."""
    return array if name in (_HEADS, _BIASES) else np.ascontiguousarray(array.T)


def _get_layer_names(adapter: Adapter) -> list[str]:
    return [name.removesuffix(".down") for name in adapter if name.endswith(".down")]


def _get_network(transformer: Transformer) -> TorchNetwork:
    assert isinstance(transformer.network, TorchNetwork)
    return transformer.network
