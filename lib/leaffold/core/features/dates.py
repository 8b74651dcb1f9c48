"""The periodic parts of dates and times, in UTC."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

GROUP = "dates"
_PARTS = ("month", "day", "weekday", "hour")
_SECONDS_PER_DAY = 86_400
# A numeric column whose values all fall between 1990 and 2050 as Unix time gets date parts too. Validation decides
# whether the head uses them.
_MIN_UNIX_SECONDS = 631_152_000
_MAX_UNIX_SECONDS = 2_524_608_000
# Unix time in seconds, and in milliseconds.
_TICKS_PER_SECOND = (1.0, 1e3)


@serializable("dates")
@dataclass
class DateParts:
    """The month, day, weekday and hour of each column in `ticks_per_second`."""

    ticks_per_second: dict[str, float]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        seconds = (values.to_float64(table[name], name) / ticks for name, ticks in self.ticks_per_second.items())
        return np.hstack([_compute_date_parts(column) for column in seconds])


def fit_date_parts(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    if GROUP not in config.head.extras:
        return None
    ticks_per_second = dict.fromkeys(schema.get_columns("date"), 1.0)
    ticks_per_second |= _allreduce_unix_time_columns(shard, schema.get_columns("numeric"))
    if not ticks_per_second:
        return None
    features = [
        FeatureSpec(name=f"{name}_{part}", sources=[name], group=GROUP, cross_fitted=False)
        for name in ticks_per_second
        for part in _PARTS
    ]
    generator = DateParts(ticks_per_second)
    return GeneratedFeatures(generator, features, generator.transform(shard.table, shard.model_indices, shard.target))


def _allreduce_unix_time_columns(shard: DataShard, columns: list[str]) -> dict[str, float]:
    """Return the ticks per second of those `columns` whose values look like Unix time on every worker."""
    # The last axis counts the values inside the range, and those outside it.
    counts = np.zeros((len(columns), len(_TICKS_PER_SECOND), 2), np.int64)
    for column_index, name in enumerate(columns):
        numbers = values.to_float64(shard.table[name], name)
        for unit_index, ticks in enumerate(_TICKS_PER_SECOND):
            is_inside = (numbers >= _MIN_UNIX_SECONDS * ticks) & (numbers < _MAX_UNIX_SECONDS * ticks)
            is_outside = ~is_inside & ~np.isnan(numbers)
            counts[column_index, unit_index] = [is_inside.sum(), is_outside.sum()]
    counts = shard.communicator.allreduce_sum(counts)
    matches = np.argwhere((counts[..., 0] > 0) & (counts[..., 1] == 0))
    return {columns[column_index]: _TICKS_PER_SECOND[unit_index] for column_index, unit_index in matches}


def _compute_date_parts(seconds: np.ndarray) -> np.ndarray:
    """Return [rows, `_PARTS`], with NaN where `seconds` is missing or out of range."""
    is_valid = np.abs(seconds) < 1e15
    days, second_of_day = np.divmod(np.where(is_valid, seconds, 0), _SECONDS_PER_DAY)
    dates = days.astype(np.int64).view("datetime64[D]")
    months = dates.astype("datetime64[M]")
    month = months.view(np.int64) % 12 + 1
    day = (dates - months).view(np.int64) + 1
    weekday = (days + 3) % 7  # 1 January 1970 was a Thursday, and Monday is 0.
    hour = second_of_day / 3600
    return np.where(is_valid[:, None], np.column_stack([month, day, weekday, hour]), np.nan)
