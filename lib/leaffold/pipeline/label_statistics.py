"""The profile's one aggregation over the whole table."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from leaffold.core.data.roles import InferredRole
from leaffold.core.tasks.inference import MAX_CLASSES
from leaffold.errors import LeaffoldError
from leaffold.pipeline.column_roles import build_row_hash
from leaffold.spark.names import quote_column

MAX_TEXT_BYTES = 64 * 2**20


@dataclass
class LabelStatistics:
    """Totals of the rows with one label. `check_ranges` has the minimum and maximum of each tentative role's check."""

    label: Any
    row_count: int
    hash_sum: int
    text_bytes: int
    check_ranges: dict[str, list[Any]]


def compute_label_statistics(
    df: DataFrame, key: Column, roles: dict[str, InferredRole], required: set[str | None]
) -> list[LabelStatistics]:
    """Aggregate by `key`, for at most `MAX_CLASSES` + 2 of its values. `required` columns count towards the hash."""
    texts = [name for name, column in roles.items() if column.role == "text"]
    sizes = [F.coalesce(F.octet_length(quote_column(name).cast("string")), F.lit(0)).cast("long") for name in texts]
    checks = {name: _build_check_expression(name, column) for name, column in roles.items() if column.fallback_role}
    hashed = [name for name, column in roles.items() if column.role != "ignore" or name in checks or name in required]
    aggregates = [
        F.count("*").alias("row_count"),
        F.sum(F.shiftright(build_row_hash(df, hashed), 32)).alias("hash_sum"),
        F.sum(sum(sizes, F.lit(0))).alias("text_bytes"),
        *(F.max(size).alias(f"max_size{index}") for index, size in enumerate(sizes)),
        *(F.array(F.min(check), F.max(check)).alias(f"range{index}") for index, check in enumerate(checks.values())),
    ]
    rows = df.groupBy(key.alias("label")).agg(*aggregates).limit(MAX_CLASSES + 2).collect()
    for index, name in enumerate(texts):
        max_size = max((row[f"max_size{index}"] for row in rows), default=0)
        if max_size > MAX_TEXT_BYTES:
            raise LeaffoldError(
                f"A text in {name!r} takes {max_size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}. Shorten it."
            )
    return [
        LabelStatistics(
            label=row["label"],
            row_count=row["row_count"],
            hash_sum=row["hash_sum"],
            text_bytes=row["text_bytes"],
            check_ranges={name: row[f"range{index}"] for index, name in enumerate(checks)},
        )
        for row in rows
    ]


def confirm_roles(roles: dict[str, InferredRole], statistics: list[LabelStatistics]) -> dict[str, InferredRole]:
    """Replace each tentative role whose check is not constant over the whole table with its fallback."""
    confirmed = dict(roles)
    for name, column in roles.items():
        if column.fallback_role and len({bound for group in statistics for bound in group.check_ranges[name]}) > 1:
            confirmed[name] = InferredRole(column.fallback_role)
    return confirmed


def _build_check_expression(name: str, column: InferredRole) -> Column:
    """Return an expression that must have one value in all rows for the tentative role to hold."""
    if column.pattern:
        return F.coalesce(quote_column(name).rlike(column.pattern), F.lit(True))
    return F.xxhash64(quote_column(name))
