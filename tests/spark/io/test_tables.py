import datetime
import decimal
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.spark.io.discovery import validate_source
from leaffold.spark.io.formats import registry
from leaffold.spark.io.formats.base import InputFormat
from leaffold.spark.io.reader import read_table

FRAME = pd.DataFrame({"id": [1, 2], "text": pd.Series(["é", None], dtype=object), "x": [0.5, 2.0]})


def read_records(spark, source, **options):
    frame = read_table(spark, str(source), ReadConfig(**options))
    return sorted((row.asDict() for row in frame.collect()), key=lambda row: row["id"])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a [1] {b}*%20.parquet", FRAME.to_parquet),
        ("t.orc", FRAME.to_orc),
        ("t.jsonl.gz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("t.TSV", lambda path: FRAME.to_csv(path, sep="\t", index=False)),
    ],
)
def test_every_format_gives_the_same_rows(spark, tmp_path, monkeypatch, name, write):
    write(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert read_records(spark, name) == FRAME.to_dict("records")


def test_directories_globs_and_uris_select_every_file(spark, tmp_path):
    (tmp_path / "deeper").mkdir()
    FRAME[:1].to_parquet(tmp_path / "a.parquet")
    FRAME[1:].drop(columns="text").to_parquet(tmp_path / "deeper" / "000000_0")
    for source in (tmp_path, tmp_path / "*", tmp_path.as_uri(), f"{tmp_path.as_uri()}/*"):
        assert read_records(spark, source) == FRAME.to_dict("records")


def test_registered_format_is_read_by_suffix_and_by_name(spark, tmp_path, monkeypatch):
    class LogFormat(InputFormat):
        name = title = "log"
        suffixes = ("log",)

        def read(self, spark, files, options, hints):
            return files.load(spark.read.format("text")).toDF("id"), {}

    (tmp_path / "t.log").write_text("a\nb\n")
    with pytest.raises(LeaffoldError, match=r"read\.format must be one of"):
        validate_source(str(tmp_path), "log")
    monkeypatch.setitem(registry.FORMATS, "log", LogFormat())
    monkeypatch.setitem(registry.FORMAT_BY_SUFFIX, "log", registry.FORMATS["log"])
    for format_name in (None, "log"):
        assert read_records(spark, tmp_path, format=format_name) == [{"id": "a"}, {"id": "b"}]


def test_a_catalog_table_is_found_by_name(spark):
    spark.range(2).createOrReplaceTempView("reading_test")
    assert read_records(spark, "reading_test") == [{"id": 0}, {"id": 1}]


def test_parquet_takes_one_job(spark, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", "reading")
    read_table(spark, str(tmp_path), ReadConfig())
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert len(spark.sparkContext.statusTracker().getJobIdsForGroup("reading")) == 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.to_datetime(["2024-03-10 02:30:00.000001999", None]), datetime.datetime(2024, 3, 10, 2, 30, 0, 1)),
        (pd.to_timedelta([90, None], unit="s"), datetime.timedelta(seconds=90)),
        (pd.array([200, None], "UInt8"), 200),
    ],
)
@pytest.mark.parametrize("partitions", [None, ["shop"]])
def test_parquet_types_written_by_pandas_are_read(spark, tmp_path, values, expected, partitions):
    extra_columns = {"big": np.array([2**64 - 1, 0], np.uint64), "kind": pd.Categorical(["a", None]), "none": None}
    frame = pd.DataFrame({"id": [1, 2], "value": values, "shop": ["x", "y"], **extra_columns}, index=[7, 3])
    frame.to_parquet(tmp_path / "t.parquet", partition_cols=partitions)
    assert read_records(spark, tmp_path / "t.parquet") == [
        {"id": 1, "value": expected, "shop": "x", "big": decimal.Decimal(2**64 - 1), "kind": "a", "none": None},
        {"id": 2, "value": None, "shop": "y", "big": 0, "kind": None, "none": None},
    ]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"train.csv": b"a"}, "trian.csv", "No file or directory matches 'trian.csv'. Did you mean 'train.csv'"),
        ({}, "no_such.table", "No file, directory or table matches"),
        ({}, "file:///no/such/path", "No file or directory matches"),
        ({}, "nonesuch:///t.csv", "No FileSystem for scheme"),
        ({"_SUCCESS": b""}, ".", "is empty"),
        ({"t.csv": b""}, "t.csv", "is empty"),
        ({"t.xlsx": b"PK"}, "t.xlsx", "read.format=csv"),
        ({"t.csv": b"a", "t.json": b"{}"}, ".", r"several formats \(csv, json\)"),
        ({"_t.csv": b"a"}, "_t.csv", "Rename"),
        ({"10:30.csv": b"a"}, "./10:30.csv", "Rename"),
        ({"t.parquet": b"a,b\n1,2\n3,4\n5,6\n"}, "t.parquet", "not a Parquet file|magic bytes"),
        ({"t.csv.gz": gzip.compress(b"a,b\n" * 99)[:-12]}, "t.csv.gz", "Unexpected end"),
        ({"t.csv": b"a,b,a\n1,2,3\n"}, "t.csv", "More than one column is named 'a'"),
        ({"t.jsonl": b'{"a": 1}\n{"a": \n'}, "t.jsonl", "line 2 is not a whole JSON object"),
        ({"t.jsonl": b'{"a": "e"}\n{"a": "caf\xe9 noir"}\n'}, "t.jsonl", "line 2 is not UTF-8"),
        ({"t.parquet": b"", "_delta_log/0.json": b"{}"}, ".", "(?i)delta"),
    ],
)
def test_invalid_source_gives_a_one_line_error(spark, tmp_path, monkeypatch, files, source, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LeaffoldError, match=message) as raised:
        read_table(spark, source, ReadConfig())
    assert "\n" not in str(raised.value)


def test_validation_checks_only_sources_that_must_be_local(tmp_path):
    for source in ("sales", "main.shop.`my orders`", "s3://bucket/t.csv", "dbfs:/t", str(tmp_path)):
        validate_source(source)
    for source in ("absent.csv", "absent.csv.gz", "absent/directory", str(tmp_path / "*.csv"), ""):
        with pytest.raises(LeaffoldError, match="No file or directory"):
            validate_source(source)


def test_validation_imports_no_pyspark():
    code = """
import sys
import leaffold.spark.io.reader
from leaffold.spark.io.discovery import validate_source
validate_source(".", "csv")
sys.exit("pyspark" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
