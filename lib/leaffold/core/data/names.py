"""Names for the columns that leaffold adds."""

from collections.abc import Iterable


def make_unique_names(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Append underscores to each name until it differs from `columns` and from the earlier names, ignoring case."""
    used_names = {name.lower() for name in columns}
    unique_names = []
    for name in names:
        while name.lower() in used_names:
            name += "_"
        used_names.add(name.lower())
        unique_names.append(name)
    return unique_names
