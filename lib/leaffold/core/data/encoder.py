"""Encoding of named columns as the dense input matrix of trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.runtime import spill
from leaffold.core.serialization import serializable


@serializable("encoder")
@dataclass
class Encoder:
    """A column with an entry in `categories` is encoded as its value's index in that list; any other is numeric.

    Trees treat the codes as unordered, unless `ordinal` is set.
    """

    columns: list[str]
    categories: dict[str, list[str]]
    ordinal: bool = False

    @cached_property
    def code_tables(self) -> dict[str, dict[str, int]]:
        return {name: values.build_code_table(categories) for name, categories in self.categories.items()}

    @property
    def is_categorical(self) -> list[bool]:
        return [name in self.categories and not self.ordinal for name in self.columns]

    def select_columns(self, columns: Sequence[str]) -> "Encoder":
        categories = {name: self.categories[name] for name in columns if name in self.categories}
        return Encoder(list(columns), categories, self.ordinal)

    def to_matrix(self, table: pa.Table) -> np.ndarray:
        """Return float32 [rows, columns]. NaN represents a missing value, or a category that is not in the list."""
        matrix = spill.allocate((table.num_rows, len(self.columns)), np.float32)
        for index, name in enumerate(self.columns):
            if name in self.categories:
                codes = values.to_codes(table[name], self.code_tables[name])
                matrix[:, index] = np.where(codes < 0, np.nan, codes)
            else:
                matrix[:, index] = values.to_float32(table[name], name)
        return matrix
