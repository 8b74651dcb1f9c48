"""A self-contained pretrained transformer, which encodes texts as vectors offline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.runtime.forks import make_fork_safe
from leaffold.core.serialization import serializable
from leaffold.core.transformers.networks import OnnxNetwork, TorchNetwork
from leaffold.core.transformers.pooling import Pooling
from leaffold.core.transformers.tokenizer import TransformerTokenizer

_VECTOR_COLUMN_PREFIX = "_leaffold_vector_"


@serializable("transformer", stored_names={"tokenizer": "tokens"})
@dataclass
class Transformer:
    """A tokenizer, a network and its pooling. `width` is the dimension of the pooled vectors."""

    tokenizer: TransformerTokenizer
    network: OnnxNetwork | TorchNetwork
    pooling: Pooling
    width: int

    @property
    def precision(self) -> str:
        """The value of `language_model.precision` in metrics.json."""
        if isinstance(self.network, TorchNetwork):
            return "float32"
        return "the graph's own" if self.network.single_text_batches else "int8"

    @make_fork_safe
    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Return float32 [texts, width] vectors. A text's vector does not depend on the other texts."""
        vectors = np.empty((len(texts), self.width), np.float32)
        for text_indices, batch_vectors in self.network.encode_batches(self.tokenizer.encode(texts), self.pooling.pool):
            vectors[text_indices] = batch_vectors
        return vectors


@serializable("embedder")
@dataclass
class Embedder:
    """Adds the vector columns that the feature generators were fitted on, one per column in `texts`."""

    transformer: Transformer
    texts: list[str]

    def add_vectors(self, table: pa.Table) -> pa.Table:
        for column in self.texts:
            distinct_texts, text_indices = get_distinct_texts(table[column])
            vectors = self.transformer.encode(distinct_texts)[text_indices]
            table = table.append_column(get_vector_column(column), to_vector_array(vectors))
        return table


def get_vector_column(text_column: str) -> str:
    """Return the name of the internal column that holds the vectors of `text_column`."""
    return _VECTOR_COLUMN_PREFIX + text_column


def get_input_column(vector_column: str) -> str:
    """Return the name of the input column that `vector_column` comes from."""
    return vector_column.removeprefix(_VECTOR_COLUMN_PREFIX)


def get_distinct_texts(column: values.Column) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts, and each row's index into them. A null is read as an empty text."""
    encoded = values.to_texts(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def to_vector_array(vectors: np.ndarray) -> pa.Array:
    """Convert a [rows, width] matrix to an Arrow array of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
