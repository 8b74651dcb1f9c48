import csv
import datetime
import gzip
import random

import pandas as pd
import pytest
from pyspark.sql import functions as F

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.csv.hints import ColumnHints
from leaffold.spark.io.reader import read_table


def read_rows(spark, path, raw_string_columns=(), **options):
    df = read_table(spark, str(path), ReadConfig(**options), ColumnHints(raw_string_columns))
    return sorted((row.asDict() for row in df.collect()), key=lambda row: row["id"])


def test_spreadsheet_export_is_parsed_to_its_displayed_values(spark, tmp_path):
    path = tmp_path / "Q1 sales [final] 100%.csv.gz"
    content = (
        "\ufeffSales;;;;;;\r\n;;;;;;\r\n;id;zip;note.`x`;price;at;\r\n"
        '0;1;00501;"a; ""b""\n\nC:\\";1.234,5;2024-03-10 02:30:00;\r\n\r\n'
        "1;2;10001;NA;NA;;\r\n"
    )
    path.write_bytes(gzip.compress(content.encode()))
    at = datetime.datetime(2024, 3, 10, 2, 30)
    assert read_rows(spark, path) == [
        {"Unnamed: 0": 0, "id": 1, "zip": "00501", "note.`x`": 'a; "b"\n\nC:\\', "price": 1234.5, "at": at},
        {"Unnamed: 0": 1, "id": 2, "zip": "10001", "note.`x`": "NA", "price": None, "at": None},
    ]


def test_columns_are_matched_by_name_and_partitions_become_columns(spark, tmp_path):
    for directory, content in {
        "shop=007": "id,a,b\n1,x,1.50\n",
        "shop=a%2Fb": "b,id,a\n2.50,2,y",
        "shop=9": "",
    }.items():
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "part.csv").write_text(content)
    (tmp_path / "README.txt").write_text("notes")
    assert read_rows(spark, tmp_path, raw_string_columns=["id", "b"]) == [
        {"id": 1, "a": "x", "b": "1.50", "shop": "007"},
        {"id": 2, "a": "y", "b": "2.50", "shop": "a/b"},
    ]


def test_error_names_a_file_with_different_columns(spark, tmp_path):
    (tmp_path / "1.csv").write_text("id,a\n1,x\n")
    (tmp_path / "2.csv").write_text("id,b\n2,y\n")
    with pytest.raises(LeaffoldError, match=r"2\.csv: its columns differ .* 'a', 'b'"):
        read_rows(spark, tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("last_row", "message"),
    [(b"0,caf\xe9\n", r"line 30002 is not UTF-8.*read\.encoding"), (b"0,a,b\n", "line 30002 has 3 cells")],
)
def test_error_far_past_the_head_gives_its_line(spark, tmp_path, last_row, message):
    (tmp_path / "t.csv").write_bytes(b"id,text\n" + b"1,some words\n" * 30_000 + last_row)
    with pytest.raises(LeaffoldError, match=message):
        read_table(spark, str(tmp_path / "t.csv"), ReadConfig())


def test_utf_16_is_read_with_the_encoding_option(spark, tmp_path):
    (tmp_path / "t.txt").write_bytes("id\ttext\r\n1\t上 \u0a0a\r\n2\tb\r\n".encode("utf-16"))
    assert read_rows(spark, tmp_path / "t.txt", encoding="utf-16") == [
        {"id": 1, "text": "上 \u0a0a"},
        {"id": 2, "text": "b"},
    ]


def test_split_file_keeps_quoted_cells_intact_and_is_typed_from_every_row(spark, tmp_path):
    session = spark.newSession()
    session.conf.set("spark.sql.files.maxPartitionBytes", "200k")
    rng = random.Random(0)
    rows = [[i, "".join(rng.choices('ab ,;"\n\\é', k=40)), "1"] for i in range(20_000)]
    rows[-1][2] = "01"
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "text", "code"], *rows])
    df = read_table(session, str(tmp_path / "t.csv"), ReadConfig())
    actual = df.withColumn("part", F.spark_partition_id()).toPandas().sort_values("id")
    assert actual[["id", "text", "code"]].values.tolist() == rows
    assert actual["part"].nunique() > 1


def test_modified_file_is_read_again(spark, tmp_path):
    for content, expected in [("id,a\n1,x\n", [{"id": 1, "a": "x"}]), ("id,a\n", [])]:
        (tmp_path / "t.csv").write_text(content)
        assert read_rows(spark, tmp_path / "t.csv") == expected


def test_csv_written_by_spark_round_trips(spark, tmp_path):
    texts = ['say "hi", twice', "plain", 'a "b" \\ c']
    spark.createDataFrame(pd.DataFrame({"id": [1, 2, 3], "text": texts})).coalesce(1).write.csv(
        str(tmp_path / "out"), header=True
    )
    assert [row["text"] for row in read_rows(spark, tmp_path / "out")] == texts


def test_too_many_columns_are_refused_from_the_header(spark, tmp_path):
    (file := tmp_path / "wide.csv").write_text(",".join(f"x{index}" for index in range(10_001)) + "\n")
    with pytest.raises(LeaffoldError, match="10,001 columns, and the limit is 10,000"):
        read_table(spark, str(file), ReadConfig())
