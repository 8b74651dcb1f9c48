"""Length statistics of each text, which normalized, lower-cased TF-IDF vectors do not preserve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures
from leaffold.core.runtime.jit import kernel
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

GROUP = "lengths"
_STATISTICS = ("length", "words", "capitals", "digits")
_CARRIAGE_RETURN, _SPACE, _UPPER_A, _UPPER_Z, _DIGIT_0, _DIGIT_9 = b"\r AZ09"


@serializable("lengths")
@dataclass
class TextLengths:
    """Each text column's character and word counts, and its fractions of ASCII capitals and digits."""

    texts: list[str]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        buffers = (values.get_utf8_buffers(values.to_texts(table[name])) for name in self.texts)
        return np.hstack([_compute_statistics(data, offsets) for data, offsets in buffers])


def fit_text_lengths(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    texts = schema.get_columns("text")
    if GROUP not in config.head.extras or not texts:
        return None
    features = [
        FeatureSpec(name=f"{text}_{statistic}", sources=[text], group=GROUP, from_text=True, cross_fitted=False)
        for text in texts
        for statistic in _STATISTICS
    ]
    generator = TextLengths(texts)
    return GeneratedFeatures(generator, features, generator.transform(shard.table, shard.model_indices, shard.target))


@kernel
def _compute_statistics(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return [rows, `_STATISTICS`] for UTF-8 `data`. Whitespace separates words, and carriage returns do not count."""
    statistics = np.empty((len(offsets) - 1, 4), np.float32)
    for row in range(len(statistics)):
        length = word_count = capital_count = digit_count = 0
        previous_byte = _SPACE
        # Adding booleans keeps the loop free of branches.
        for byte in data[offsets[row] : offsets[row + 1]]:
            starts_character = (byte & 0xC0) != 0x80
            length += starts_character & (byte != _CARRIAGE_RETURN)
            word_count += (byte > _SPACE) & (previous_byte <= _SPACE)
            capital_count += (byte >= _UPPER_A) & (byte <= _UPPER_Z)
            digit_count += (byte >= _DIGIT_0) & (byte <= _DIGIT_9)
            previous_byte = byte
        statistics[row, 0] = length
        statistics[row, 1] = word_count
        statistics[row, 2] = capital_count / max(length, 1)
        statistics[row, 3] = digit_count / max(length, 1)
    return statistics
