"""A trained network, and the head that sums several. Scoring needs no PyTorch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from leaffold.core.heads.preprocessor import HeadInputs, HeadPreprocessor, encode_leaves_one_hot
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.linear.simd import LANES
from leaffold.core.serialization import serializable


@serializable("network", stored_names={"leaf_offsets": "firsts", "output_weight": "share"})
@dataclass
class Network:
    """`weights["leaves"]` has a row for each leaf of `trees`, and `leaf_offsets` has the row of each tree's leaf 0.

    The head multiplies the network's output by `output_weight`.
    """

    weights: dict[str, np.ndarray]
    trees: np.ndarray
    leaf_offsets: np.ndarray
    output_weight: float = 1.0

    def compute_embedding(self, inputs: HeadInputs) -> np.ndarray:
        """Return the mean of the vectors of each row's leaves."""
        table = self.weights["leaves"]
        leaf_ids = inputs.leaf_ids[:, self.trees]
        bags = encode_leaves_one_hot(leaf_ids, self.leaf_offsets, len(table), 1 / max(1, len(self.trees)))
        return pool_bags(bags, table)

    def compute_output(self, inputs: HeadInputs) -> np.ndarray:
        one_hot = pool_bags(inputs.one_hot, self.weights["one_hot"])
        return forward(self.weights, inputs.dense, one_hot, self.compute_embedding(inputs))


@serializable("network_head", stored_names={"preprocessor": "design"})
@dataclass
class NetworkHead:
    """Each member is a list of stages. The last member has learnt from the most rows."""

    preprocessor: HeadPreprocessor
    members: list[list[Network]]

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        inputs = self.preprocessor.transform(table)
        outputs = (
            network.output_weight * network.compute_output(inputs) for member in self.members for network in member
        )
        return self.preprocessor.to_margins(inputs.base_margin + sum(outputs))

    def compute_embedding(self, table: pa.Table) -> np.ndarray:
        """Return the leaf embeddings of the last member's stages, concatenated."""
        inputs = self.preprocessor.transform(table)
        return np.hstack([network.compute_embedding(inputs) for network in self.members[-1]])

    @property
    def embedding_width(self) -> int:
        return sum(network.weights["leaves"].shape[1] for network in self.members[-1])


def forward(weights: dict[str, Any], dense: Any, one_hot: Any, leaves: Any) -> Any:
    """Apply the layers that follow the two embedding tables, to NumPy arrays or to PyTorch tensors."""
    hidden = (dense @ weights["dense"] + one_hot + leaves @ weights["from_leaves"] + weights["bias"]).clip(0)
    for layer in range(sum(name.startswith("layer") for name in weights)):
        hidden = (hidden @ weights[f"layer{layer}"] + weights[f"bias{layer}"]).clip(0)
    return hidden @ weights["output"] + dense @ weights["skip"] + weights["intercept"]


def pool_bags(bags: CsrMatrix, table: np.ndarray) -> np.ndarray:
    """Return `bags @ table`."""
    row_count = len(bags.indptr) - 1
    sums = np.zeros((row_count, table.shape[1]), np.float32)
    bags.add_margins(slice(0, row_count), to_simd_view(table), to_simd_view(sums))
    return sums


def to_simd_view(matrix: np.ndarray) -> np.ndarray:
    """Return a view for the linear solver's kernels, which process `LANES` values at a time."""
    return matrix.reshape(len(matrix), matrix.shape[1] // LANES, LANES)
