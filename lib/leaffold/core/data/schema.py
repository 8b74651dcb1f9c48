"""The input columns that a model reads, and the training categories of each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.category_matching import CategoryMatcher
from leaffold.core.data.encoder import Encoder
from leaffold.core.data.normalizer import Normalizer, fit_normalizer
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable

FEATURE_ROLES = ("text", "numeric", "date", "categorical", "vector")
# A column's rarer values count as unseen. This bounds the model, and what the workers exchange.
MAX_CATEGORIES = 100_000


@serializable("schema")
@dataclass
class Schema:
    """`roles` covers the feature columns only. Each list in `categories` is in descending order of frequency.

    Models saved without a `normalizer` match names exactly and do not normalize values.
    """

    roles: dict[str, str]
    categories: dict[str, list[str]]
    ids: list[str]
    normalizer: Normalizer | None = None

    def get_columns(self, *roles: str) -> list[str]:
        """Return the feature columns that have one of `roles`."""
        return [name for name, role in self.roles.items() if role in roles]

    @cached_property
    def tabular(self) -> Encoder:
        """The encoder of the numeric, date and categorical columns."""
        return Encoder(self.get_columns("numeric", "date", "categorical"), self.categories)

    def match_columns(self, columns: Iterable[str], expected_names: Iterable[str]) -> list[str]:
        """Return, for each expected name, the matching entry of `columns`, or the name itself if none matches."""
        return self.normalizer.match_columns(columns, expected_names) if self.normalizer else list(expected_names)

    def normalize_table(self, table: pa.Table) -> pa.Table:
        """Return `table`, whose columns have the training names, with its values in their training representation."""
        return self.normalizer.normalize_table(table, self._category_matchers) if self.normalizer else table

    def with_csv_conventions(self, conventions: Mapping[str, str]) -> "Schema":
        """Return a copy with `Normalizer.csv_conventions` set."""
        assert self.normalizer, "fit_schema sets the normalizer"
        return replace(self, normalizer=replace(self.normalizer, csv_conventions=dict(conventions)))

    @cached_property
    def _category_matchers(self) -> dict[str, CategoryMatcher]:
        boolean_columns = self.normalizer.boolean_columns if self.normalizer else []
        return {
            name: CategoryMatcher(categories, is_boolean=name in boolean_columns)
            for name, categories in self.categories.items()
        }


def get_feature_roles(roles: dict[str, str]) -> dict[str, str]:
    return {name: role for name, role in roles.items() if role in FEATURE_ROLES}


def fit_schema(
    table: pa.Table, roles: dict[str, str], communicator: Communicator, time_column: str | None = None
) -> Schema:
    """Collect the categories and fit the normalizer. This is a collective call."""
    categories = {
        name: _allreduce_categories(table[name], communicator) for name, role in roles.items() if role == "categorical"
    }
    ids = [name for name, role in roles.items() if role == "id"]
    return Schema(get_feature_roles(roles), categories, ids, fit_normalizer(table, roles, time_column, communicator))


def _allreduce_categories(column: values.Column, communicator: Communicator) -> list[str]:
    """Return the `MAX_CATEGORIES` most frequent values over all workers."""
    names, indices = values.factorize(column)
    local_counts: Counter[str] = Counter()
    for name, count in zip(names, np.bincount(indices, minlength=len(names)).tolist(), strict=True):
        if name is not None:
            local_counts[name] += count
    # Each worker adds only values that the others have not sent, so the exchange does not grow with their number.
    candidates: dict[str, None] = {}
    ranked_names = _sort_by_count(local_counts)
    for rank in range(communicator.size):
        new_names = []
        if rank == communicator.rank:
            budget = max(MAX_CATEGORIES - len(candidates), MAX_CATEGORIES // communicator.size)
            new_names = list(islice((name for name in ranked_names if name not in candidates), budget))
        candidates |= dict.fromkeys(communicator.broadcast(new_names, rank))
    counts = communicator.allreduce_sum(np.array([local_counts[name] for name in candidates], np.int64))
    return _sort_by_count(dict(zip(candidates, counts.tolist(), strict=True)))[:MAX_CATEGORIES]


def _sort_by_count(counts: dict[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))
