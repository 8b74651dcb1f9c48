"""Dates encoded as numbers. Each value is converted independently, so no row depends on the rest of its batch."""

from dataclasses import dataclass

import numpy as np

from leaffold.errors import LeaffoldError

_DAY_SECONDS = 86_400
_YEAR_SECONDS = 365.2425 * _DAY_SECONDS
# The maximum distance of a date from the training years. `_FAR_YEARS` applies if no encoding is within `_NEAR_YEARS`.
_NEAR_YEARS = 1
_FAR_YEARS = 40
# A numeric column whose values all decode to these years may hold dates.
_PLAUSIBLE_YEARS = 1990, 2050
# A time in these years is never reinterpreted in another encoding.
_POSSIBLE_YEARS = 1900, 2200


@dataclass(frozen=True)
class _UnixTime:
    """Unix time in units of 1 / `ticks_per_second` seconds."""

    ticks_per_second: float

    def decode(self, numbers: np.ndarray) -> np.ndarray:
        return numbers / self.ticks_per_second

    def encode(self, seconds: np.ndarray) -> np.ndarray:
        return seconds * self.ticks_per_second


@dataclass(frozen=True)
class _DayCount:
    """A count of days, in which 1970-01-01 is number `epoch_day`."""

    epoch_day: int

    def decode(self, numbers: np.ndarray) -> np.ndarray:
        # A fraction of a day is not precise to the microsecond.
        return np.round((numbers - self.epoch_day) * _DAY_SECONDS, 3)

    def encode(self, seconds: np.ndarray) -> np.ndarray:
        return seconds / _DAY_SECONDS + self.epoch_day


@dataclass(frozen=True)
class _CalendarDigits:
    """YYYYMMDD, followed by hhmmss if `has_time`."""

    has_time: bool

    def decode(self, numbers: np.ndarray) -> np.ndarray:
        """Return Unix seconds, with NaN where the digits are not a valid date."""
        digits = numbers if self.has_time else numbers * 1e6
        has_four_digit_year = (digits >= 1e13) & (digits < 1e14)
        digits = np.where(has_four_digit_year, digits, 0).astype(np.int64)
        month, day, hour, minute, second = (digits // 10**power % 100 for power in (8, 6, 4, 2, 0))
        months = ((digits // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]").astype(np.int64) + day - 1
        seconds = (days * _DAY_SECONDS + hour * 3600 + minute * 60 + second).astype(np.float64)
        # A field out of range, as in 30 February, does not survive the round trip.
        return np.where(has_four_digit_year & (self.encode(seconds) == numbers), seconds, np.nan)

    def encode(self, seconds: np.ndarray) -> np.ndarray:
        days, time_of_day = np.divmod(np.nan_to_num(seconds).astype(np.int64), _DAY_SECONDS)
        dates = days.astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        years, month = np.divmod(months.astype(np.int64), 12)
        digits = (years + 1970) * 10**4 + (month + 1) * 100 + (dates - months).astype(np.int64) + 1
        if self.has_time:
            time_digits = time_of_day // 3600 * 10**4 + time_of_day // 60 % 60 * 100 + time_of_day % 60
            digits = digits * 10**6 + time_digits
        return np.where(np.isnan(seconds), np.nan, digits)


# Saved models refer to these keys.
ENCODINGS: dict[str, _UnixTime | _DayCount | _CalendarDigits] = {
    "Unix seconds": _UnixTime(1),
    "Unix milliseconds": _UnixTime(1e3),
    "Unix microseconds": _UnixTime(1e6),
    "Unix nanoseconds": _UnixTime(1e9),
    "days since 1970": _DayCount(0),
    "spreadsheet serial": _DayCount(25_569),
    "YYYYMMDD": _CalendarDigits(has_time=False),
    "YYYYMMDDhhmmss": _CalendarDigits(has_time=True),
}


def to_years(seconds: np.ndarray) -> np.ndarray:
    """Return the fractional year of each Unix time, accurate to about a day."""
    return 1970 + seconds / _YEAR_SECONDS


def decode_dates(numbers: np.ndarray, first_year: int, last_year: int, column_name: str) -> np.ndarray:
    """Return Unix seconds for `numbers`, each by the one encoding that gives a date in or near the training years."""
    candidates = _decode_all(numbers)
    years = to_years(candidates)
    distance = np.maximum(first_year - years, years - (last_year + 1))
    is_near = distance <= _NEAR_YEARS
    # Any number decodes to about 1970 in too fine a unit, so that year counts only near the training years.
    is_far = (distance <= _FAR_YEARS) & (np.abs(candidates) > _YEAR_SECONDS)
    is_plausible = np.where(is_near.any(axis=0), is_near, is_far)
    invalid = np.flatnonzero(is_plausible.sum(axis=0) != 1)
    if len(invalid):
        encodings = [name for name, matches in zip(ENCODINGS, is_plausible[:, invalid[0]], strict=True) if matches]
        reason = f"could be {' or '.join(encodings)}" if encodings else "is not near those years in any known encoding"
        raise LeaffoldError(
            f"Column {column_name!r} held dates from {first_year} to {last_year} in training, and the number "
            f"{numbers[invalid[0]]:.19g} {reason}. Convert the column to dates or to ISO strings such as 2024-01-31."
        )
    return candidates[is_plausible.argmax(axis=0), np.arange(len(numbers))]


def find_encoding(minimum: float, maximum: float) -> str | None:
    """Return the key in `ENCODINGS` under which both ends of a numeric column's range are plausible dates."""
    is_plausible = _is_in_years(_decode_all(np.array([minimum, maximum])), _PLAUSIBLE_YEARS).all(axis=1)
    return list(ENCODINGS)[is_plausible.argmax()] if is_plausible.sum() == 1 else None


def convert_to_encoding(numbers: np.ndarray, encoding: str) -> np.ndarray:
    """Convert each number that is not a date in `encoding`, but is a plausible date in exactly one other encoding."""
    candidates = _decode_all(numbers)
    seconds = candidates[list(ENCODINGS).index(encoding)]
    is_valid = _is_in_years(seconds, _POSSIBLE_YEARS) & (np.abs(seconds) > _YEAR_SECONDS)
    is_plausible = _is_in_years(candidates, _PLAUSIBLE_YEARS)
    indices = np.flatnonzero(~is_valid & (is_plausible.sum(axis=0) == 1))
    converted = numbers.copy()
    source_encodings = is_plausible[:, indices].argmax(axis=0)
    converted[indices] = ENCODINGS[encoding].encode(candidates[source_encodings, indices])
    return converted


def _is_in_years(seconds: np.ndarray, year_range: tuple[int, int]) -> np.ndarray:
    years = to_years(seconds)
    return (years >= year_range[0]) & (years < year_range[1])


def _decode_all(numbers: np.ndarray) -> np.ndarray:
    """Return [encodings, numbers] Unix seconds."""
    with np.errstate(over="ignore"):
        return np.stack([encoding.decode(numbers) for encoding in ENCODINGS.values()])
