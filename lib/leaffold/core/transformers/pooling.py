"""Pooling of token states into one vector per text, as sentence-transformers defines it."""

from dataclasses import dataclass, field

import numpy as np

from leaffold.core.serialization import serializable
from leaffold.core.transformers.tokenizer import TokenBatch
from leaffold.errors import LeaffoldError

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@serializable("language_projection")
@dataclass
class Projection:
    """A dense layer after pooling. `matrix` is [outputs, inputs], and `tanh` selects the activation."""

    matrix: np.ndarray
    bias: np.ndarray
    tanh: bool

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        if vectors.shape[1] != self.matrix.shape[1]:
            raise LeaffoldError(f"A projection takes {self.matrix.shape[1]} values, and was given {vectors.shape[1]}.")
        vectors = vectors @ self.matrix.T + self.bias
        return np.tanh(vectors) if self.tanh else vectors


@serializable("language_pooling", stored_names={"prompt_length": "skipped"})
@dataclass
class Pooling:
    """The steps between a network's hidden states and a text's vector.

    Attributes:
        modes: Names from `POOLING_MODES`. Their results are concatenated.
        prompt_length: The number of leading tokens that are excluded from pooling.
        projections: Dense layers, applied in order.
        unit_length: Whether the result is L2-normalized.
    """

    modes: list[str] = field(default_factory=lambda: ["mean"])
    prompt_length: int = 0
    projections: list[Projection] = field(default_factory=list)
    unit_length: bool = False

    def pool(self, hidden_states: np.ndarray, batch: TokenBatch) -> np.ndarray:
        """Return float32 [texts, width] vectors from [texts, tokens, hidden size] states."""
        # In float64, the order of summation does not affect the float32 result.
        hidden_states = hidden_states.astype(np.float64)
        vectors = np.hstack([self._pool_by_mode(mode, hidden_states, batch) for mode in self.modes])
        for projection in self.projections:
            vectors = projection.apply(vectors)
        if self.unit_length:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors.astype(np.float32)

    def compute_token_weights(self, mode: str, batch: TokenBatch) -> np.ndarray:
        """Return the [texts, tokens] weight of each token in its text's vector. "max" gets the weights of "mean"."""
        positions = np.arange(batch.ids.shape[1])
        last_positions = batch.lengths[:, None] - 1
        first_positions = np.minimum(self.prompt_length, last_positions)
        if mode == "cls":
            return (positions == first_positions).astype(np.float64)
        if mode == "lasttoken":
            return (positions == last_positions).astype(np.float64)
        is_pooled = batch.mask & (positions >= first_positions)
        weights = np.where(is_pooled, positions + 1.0 if mode == "weightedmean" else 1.0, 0.0)
        totals = weights.sum(axis=1, keepdims=True)
        return weights / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)

    def _pool_by_mode(self, mode: str, hidden_states: np.ndarray, batch: TokenBatch) -> np.ndarray:
        token_weights = self.compute_token_weights(mode, batch)
        if mode == "max":
            return hidden_states.max(axis=1, where=token_weights[..., None] > 0, initial=-np.inf)
        return np.einsum("tk,tkw->tw", token_weights, hidden_states)
