import datetime
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from leaffold.core.data.key_counts import allreduce_frequent_keys, allreduce_key_statistics
from leaffold.core.data.row_keys import EMPTY_KEY, hash_categories, hash_strings
from leaffold.core.runtime.communicator import Communicator

EQUAL_VALUES = [
    ["00501", 501, 501.0, "501.00", " 501", Decimal("501.0")],
    ["1.50", 1.5, np.float32(1.5), "01.5"],
    [0, "000", "0.0", False, "FALSE"],
    [1, True, "True"],
    [-20, "-20.0"],
    [10, "10"],
    [100],
    [2**60 + 1, str(2**60 + 1)],
    [2**60],
    ["Zürich", "Zu\u0308rich", "ZÜRICH ", "Ｚürich"],
    ["Zurich"],
    ["2024-01-05", datetime.date(2024, 1, 5), datetime.datetime(2024, 1, 5)],
    ["."],
    [None, "", "  ", float("nan")],
]


def test_category_keys_are_equal_only_for_forms_of_one_value():
    keys = [{int(hash_categories(pa.array([value]))[0]) for value in forms} for forms in EQUAL_VALUES]
    assert [len(group) for group in keys] == [1] * len(keys)
    assert len(set.union(*keys)) == len(keys)
    assert keys[-1] == {EMPTY_KEY}


def test_text_keys_ignore_case_whitespace_and_unicode_form():
    keys = hash_strings(pa.array(["Très bien\r\nmerci", "tre\u0300s  bien merci ", "tres bien merci"]))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(("key_count", "tolerance"), [(500, 0), (400_000, 0.02)])
def test_key_statistics_match_exact_counts(key_count, tolerance):
    keys = np.random.default_rng(0).integers(key_count, size=key_count).astype(np.uint64)
    counts = Counter(keys.tolist())
    statistics = allreduce_key_statistics(keys, Communicator())
    assert statistics.distinct_count == pytest.approx(len(counts), rel=tolerance)
    assert statistics.singleton_count == pytest.approx(list(counts.values()).count(1), rel=tolerance)


def test_frequent_keys_are_the_most_frequent_in_key_order():
    keys, counts = allreduce_frequent_keys(np.array([9, 9, 9, 4, 7, 7], np.uint64), 2, Communicator())
    assert keys.tolist() == [7, 9]
    assert counts.tolist() == [2, 3]
