import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from leaffold.core.data.frames import to_arrow
from leaffold.errors import LeaffoldError
from leaffold.spark.io import in_memory
from leaffold.spark.io.reader import from_pandas

# Each column as pandas holds it, and the expected values in Spark.
COLUMNS = {
    "id": (pd.array([2**62 + 1, None], "Int64"), [2**62 + 1, None]),
    "unsigned": (np.array([2**64 - 1, 0], np.uint64), [2**64 - 1, 0]),
    "huge": ([10**30, 1], [str(10**30), "1"]),
    "half": (np.array([0.5, np.nan], np.float16), [0.5, None]),
    "kind": (pd.Categorical([None, 3]), [None, 3]),
    "bins": (pd.cut([1, 9], [0, 5]), ["(0, 5]", None]),
    "text": (["é", np.nan], ["é", None]),
    "string": (pd.array(["a", pd.NA], "string[pyarrow]"), ["a", None]),
    "mixed": ([2.0, "x"], ["2", "x"]),
    "none": ([None, None], [None, None]),
    "money": ([decimal.Decimal("1.10"), None], [decimal.Decimal("1.10"), None]),
    "vector": ([np.array([1.0, 2.0]), [3.0]], [[1.0, 2.0], [3.0]]),
    "month": (pd.PeriodIndex(["2024-01", None], freq="M"), ["2024-01", None]),
    "ancient": ([datetime.date(1, 1, 1), None], [datetime.date(1, 1, 1), None]),
    "clock": ([datetime.time(1, 2), None], ["01:02:00.000000", None]),
    "sparse": (pd.arrays.SparseArray([0, 5]), [0, 5]),
    # This time does not exist in New York.
    "naive": (pd.to_datetime(["2024-03-10 02:30:00.000000001", None]), [datetime.datetime(2024, 3, 10, 2, 30), None]),
    7: ([True, False], [True, False]),
    "a.b `c`, d": ([1, 2], [1, 2]),
}


@pytest.fixture(params=["shared disk", "no shared disk"])
def session(request, spark, monkeypatch):
    if request.param == "no shared disk":
        monkeypatch.setattr(in_memory, "is_local_master", lambda _: False)
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "America/New_York")
    return session


def test_values_are_unchanged_in_spark(session):
    frame = pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()}).set_axis(["p", "q"])
    frame["zoned"] = pd.Timestamp("1970-01-01 02:00", tz="Europe/Berlin")
    with from_pandas(session, frame) as df:
        rows = df.withColumn("zoned", F.unix_seconds("zoned")).collect()
    rows.sort(key=lambda row: row["id"] is None)
    expected = {str(name): values for name, (_, values) in COLUMNS.items()} | {"zoned": [3600, 3600]}
    assert {name: [row[name] for row in rows] for name in df.columns} == expected


def test_a_frame_without_rows_keeps_its_columns(session):
    with from_pandas(session, pd.DataFrame({"a": [1], "b": ["x"]})[:0]) as df:
        assert (df.dtypes, df.count()) == ([("a", "bigint"), ("b", "string")], 0)


@pytest.mark.parametrize("names", [["a", "a"], [1, "1"], ["a", "A"]])
def test_duplicate_column_names_are_rejected(spark, names):
    frame = pd.DataFrame([[1, 2]], columns=names)
    with pytest.raises(LeaffoldError, match="Rename"), from_pandas(spark, frame):
        pass


def test_only_the_requested_columns_are_converted():
    frame = pd.DataFrame([[1, 2, "\ud800", 4.5]], columns=["a", "extra", "extra", 0], dtype=object)
    assert to_arrow(frame, ["0", "a"]).to_pylist() == [{"0": 4.5, "a": 1}]
    with pytest.raises(LeaffoldError, match="lacks these columns: 'b', 'c'"):
        to_arrow(frame, ["a", "b", "c"])
