"""Data-parallel training of one network. Workers hold different rows and equal weights, and sum each gradient."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from leaffold.core.data.shard import DataShard
from leaffold.core.heads.neural.embedding import embed_bags
from leaffold.core.heads.neural.network import Network, forward
from leaffold.core.heads.preprocessor import HeadInputs, HeadPreprocessor, encode_leaves_one_hot
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.trees.nodes import to_offsets

if TYPE_CHECKING:
    from leaffold.config.head import NetworkConfig

_STEPS_PER_EPOCH = 48
_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 4096
# The saved weights are an exponential moving average over about this many epochs.
_AVERAGED_EPOCHS = 1.0
# An epoch that lowers the loss by less than this fraction does not reset the early-stopping counter.
_MIN_RELATIVE_IMPROVEMENT = 3e-4
_SCORING_BATCH_ROWS = 20_000
# An embedding table has a vector per id and few rows for each, so it would overfit before the layers have learnt.
# The tables therefore get a lower learning rate and a stronger weight decay.
_LEAF_LR_MULTIPLIER = 0.07
_ONE_HOT_LR_MULTIPLIER = 0.03
_TABLE_DECAY_MULTIPLIER = 100


@dataclass
class TrainingResult:
    """`network` is the state after `epochs` epochs. `curve` is the validation loss after each epoch that ran."""

    network: Network
    epochs: int
    curve: list[float]


@dataclass
class NetworkTrainer:
    """Holds a shard's preprocessed `inputs`. `allreduce_sum` sums a tensor over the workers, in place."""

    shard: DataShard
    preprocessor: HeadPreprocessor
    inputs: HeadInputs
    settings: "NetworkConfig"
    device: torch.device
    allreduce_sum: Callable[[torch.Tensor], object]

    def __post_init__(self) -> None:
        self.one_hot = self.inputs.one_hot.to_scipy()
        self.base_margins = self.preprocessor.to_margins(self.inputs.base_margin)

    def train(
        self,
        trees: np.ndarray,
        base_margins: np.ndarray,
        train_mask: np.ndarray,
        valid_mask: np.ndarray | None,
        max_epochs: int,
        seed: tuple[int, ...],
    ) -> TrainingResult:
        """Train a network that corrects `base_margins` from the leaves of `trees`. This is a collective call.

        With a `valid_mask`, training stops early and the result is that of the best epoch.
        """
        communicator = self.shard.communicator
        leaf_offsets = to_offsets(np.diff(self.preprocessor.leaves.leaf_offsets)[trees])
        weights = self._initialize_weights(int(leaf_offsets[-1]), np.random.default_rng([self.settings.seed, *seed]))
        best_network = Network(weights, trees, leaf_offsets[:-1])
        best_epoch = 0
        best_loss = math.inf
        stalled_epochs = 0
        curve: list[float] = []
        networks = self._iterate_epochs(best_network, base_margins, train_mask, max_epochs, seed)
        for epoch, network in enumerate(networks, start=1):
            is_best = True
            if valid_mask is not None:
                loss = self.allreduce_loss(self.add_network_outputs([network], base_margins, valid_mask), valid_mask)
                curve.append(loss)
                has_improved = communicator.allreduce_any(loss < best_loss * (1 - _MIN_RELATIVE_IMPROVEMENT))
                stalled_epochs = 0 if has_improved else stalled_epochs + 1
                is_best = communicator.allreduce_any(loss < best_loss)
                if is_best:
                    best_loss = loss
            if is_best:
                best_network = network
                best_epoch = epoch
            if stalled_epochs >= self.settings.patience:
                break
        return TrainingResult(best_network, best_epoch, curve)

    def add_network_outputs(self, networks: list[Network], base_margins: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return a copy of `base_margins`, with each network's weighted output added to the rows in `mask`."""
        margins = base_margins.copy()
        indices = np.flatnonzero(mask)
        for start in range(0, len(indices), _SCORING_BATCH_ROWS):
            batch = indices[start : start + _SCORING_BATCH_ROWS]
            inputs = HeadInputs(
                base_margin=self.inputs.base_margin[batch],
                dense=self.inputs.dense[batch],
                one_hot=self._take_one_hot(batch),
                leaf_ids=self.inputs.leaf_ids[batch],
            )
            output = sum(network.output_weight * network.compute_output(inputs) for network in networks)
            margins[batch] += self.preprocessor.scale * output
        return margins

    def allreduce_loss(self, margins: np.ndarray, mask: np.ndarray) -> float:
        return float(self.shard.allreduce_mean(self.shard.target.task.compute_losses(margins, self.shard.y), mask))

    def _iterate_epochs(
        self,
        initial: Network,
        base_margins: np.ndarray,
        train_mask: np.ndarray,
        epoch_count: int,
        seed: tuple[int, ...],
    ) -> Iterator[Network]:
        """Yield the network with the averaged weights after each epoch."""
        shard = self.shard
        train_mask = train_mask & (shard.weight > 0)
        indices = np.flatnonzero(train_mask)
        row_count = shard.allreduce_count(train_mask)
        batch_size = self.settings.batch or np.clip(row_count // _STEPS_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)
        step_count = max(1, math.ceil(row_count / batch_size))
        total_weight = float(shard.communicator.allreduce_sum([shard.weight[train_mask].sum()])[0])
        weight_per_step = max(total_weight, 1e-30) / step_count

        flat_weights, flat_gradient, weights = _flatten_weights(initial.weights, self.device)
        average = flat_weights.clone()
        optimizer = _create_optimizer(weights, self.settings, step_count)
        random = np.random.default_rng([self.settings.seed, *seed, shard.communicator.rank + 1])
        for epoch in range(epoch_count):
            batches = np.array_split(random.permutation(indices), step_count)
            for step, batch in enumerate(batches, start=epoch * step_count + 1):
                flat_gradient.zero_()
                if len(batch):
                    leaves = self._encode_leaves_with_dropout(initial, batch, random)
                    loss = self._compute_batch_loss(weights, batch, leaves, base_margins) / weight_per_step
                    loss.backward()
                self.allreduce_sum(flat_gradient)
                optimizer.step()
                average.lerp_(flat_weights, max(2 / (step + 1), 1 / (_AVERAGED_EPOCHS * step_count + 1)))
            yield Network(_unflatten_weights(average, initial.weights), initial.trees, initial.leaf_offsets)

    def _encode_leaves_with_dropout(
        self, network: Network, batch: np.ndarray, random: np.random.Generator
    ) -> CsrMatrix:
        tree_count = len(network.trees)
        kept_count = math.ceil(tree_count * (1 - self.settings.dropout))
        kept_indices = np.sort(random.permutation(tree_count)[:kept_count])
        leaf_ids = self.inputs.leaf_ids[batch][:, network.trees[kept_indices]]
        leaf_count = len(network.weights["leaves"])
        return encode_leaves_one_hot(leaf_ids, network.leaf_offsets[kept_indices], leaf_count, 1 / max(1, kept_count))

    def _compute_batch_loss(
        self, weights: dict[str, torch.Tensor], batch: np.ndarray, leaves: CsrMatrix, base_margins: np.ndarray
    ) -> torch.Tensor:
        """Return the weighted sum of the losses of the rows at `batch`."""
        task = self.shard.target.task
        one_hot = embed_bags(self._take_one_hot(batch), weights["one_hot"])
        dense = self._to_tensor(self.inputs.dense[batch])
        output = forward(weights, dense, one_hot, embed_bags(leaves, weights["leaves"]))
        y = self.shard.y[batch]
        if task.is_classification:
            output = output + self._to_tensor(base_margins[batch])
        else:
            y = (y - base_margins[batch, 0]) / self.preprocessor.scale
        return task.compute_torch_losses(output, self._to_tensor(y)) @ self._to_tensor(self.shard.weight[batch])

    def _initialize_weights(self, leaf_count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """The output layer starts at zero, so an untrained network corrects nothing. So does an untrained id."""
        width = self.settings.width
        dense_count = self.inputs.dense.shape[1]
        output_count = self.shard.target.output_count

        def draw_layer(input_count: int) -> np.ndarray:
            return random.normal(0, max(1, input_count) ** -0.5, (input_count, width))

        weights = {
            "leaves": np.zeros((leaf_count, self.settings.embedding)),
            "one_hot": np.zeros((self.inputs.one_hot.width, width)),
            "dense": draw_layer(dense_count),
            "from_leaves": draw_layer(self.settings.embedding),
            "bias": draw_layer(1)[0] / 4,
            "output": np.zeros((width, output_count)),
            "skip": np.zeros((dense_count, output_count)),
            "intercept": np.zeros(output_count),
        }
        for layer in range(self.settings.layers - 1):
            weights[f"layer{layer}"] = draw_layer(width)
            weights[f"bias{layer}"] = np.zeros(width)
        return {name: array.astype(np.float32) for name, array in weights.items()}

    def _take_one_hot(self, indices: np.ndarray) -> CsrMatrix:
        matrix = self.one_hot[indices]
        return CsrMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data, matrix.shape[1])

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)


def _create_optimizer(
    weights: dict[str, torch.Tensor], settings: "NetworkConfig", step_count: int
) -> torch.optim.Optimizer:
    """An epoch of many steps decays the weights no more than a usual one, or it would forget its first rows."""
    learning_rate = settings.learning_rate
    decay = settings.weight_decay * min(1, _STEPS_PER_EPOCH / step_count)
    table_decay = decay * _TABLE_DECAY_MULTIPLIER
    groups: list[dict[str, Any]] = [
        {"params": [weights["leaves"]], "lr": learning_rate * _LEAF_LR_MULTIPLIER, "weight_decay": table_decay},
        {"params": [weights["one_hot"]], "lr": learning_rate * _ONE_HOT_LR_MULTIPLIER, "weight_decay": table_decay},
        {"params": [tensor for name, tensor in weights.items() if name not in ("leaves", "one_hot")]},
    ]
    return torch.optim.AdamW(groups, learning_rate, weight_decay=decay, fused=True)


def _flatten_weights(
    arrays: dict[str, np.ndarray], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Return all weights as one tensor for averaging, their gradient as one for the allreduce, and views by name."""
    flat_weights = torch.as_tensor(np.concatenate([array.ravel() for array in arrays.values()]), device=device)
    flat_gradient = torch.zeros_like(flat_weights)
    sizes = [array.size for array in arrays.values()]
    weights = {}
    for name, values, gradient in zip(arrays, flat_weights.split(sizes), flat_gradient.split(sizes), strict=True):
        weights[name] = values.view(arrays[name].shape).detach().requires_grad_()
        weights[name].grad = gradient.view(arrays[name].shape)
    return flat_weights, flat_gradient, weights


def _unflatten_weights(flat_weights: torch.Tensor, templates: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return copies of the weights, with the names and shapes of `templates`."""
    parts = flat_weights.cpu().split([array.size for array in templates.values()])
    return {
        name: part.numpy().reshape(templates[name].shape).copy() for name, part in zip(templates, parts, strict=True)
    }
