"""What a config or a fitted model specifies about the columns of a CSV file."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from leaffold.core.data.normalizer import Normalizer
    from leaffold.core.fitted_model import FittedModel


@dataclass(frozen=True)
class HeaderHints:
    """`ColumnHints` resolved to the names in one header. `conventions` are those of the training file."""

    raw_string_columns: Collection[str]
    used_columns: Collection[str] | None
    conventions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnHints:
    """Guidance for type inference. Formats that store their types ignore it.

    Attributes:
        raw_string_columns: Columns whose values must be kept exactly as written.
        used_columns: Columns in which an ambiguous value is an error. Others stay strings. None means all.
        normalizer: Matches the names from training to the header, and has the conventions of the training file.
        categories: The categories from training, by column.
    """

    raw_string_columns: Collection[str] = ()
    used_columns: Collection[str] | None = None
    normalizer: "Normalizer | None" = None
    categories: Mapping[str, Iterable[str]] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: "FittedModel") -> "ColumnHints":
        """Return the hints under which a file is read as the training file was."""
        schema = model.featurizer.schema
        return cls(schema.ids + schema.get_columns("text"), model.inputs, schema.normalizer, schema.categories)

    def match_header(self, header: list[str]) -> HeaderHints:
        raw_string_columns = [*self.raw_string_columns, *self._find_non_integer_categoricals()]
        if self.normalizer is None or self.used_columns is None:
            return HeaderHints(set(raw_string_columns), self.used_columns)
        names = list(dict.fromkeys([*self.used_columns, *raw_string_columns]))
        source_names = dict(zip(names, self.normalizer.match_columns(header, names), strict=True))
        return HeaderHints(
            {source_names[name] for name in raw_string_columns},
            {source_names[name] for name in self.used_columns},
            {source_names.get(name, name): value for name, value in self.normalizer.csv_conventions.items()},
        )

    def _find_non_integer_categoricals(self) -> list[str]:
        """Integer categoricals are parsed, as in training, so that " 12" matches the category "12"."""
        return [
            name
            for name, categories in self.categories.items()
            if not all(category.lstrip("-").isdigit() for category in categories)
        ]
