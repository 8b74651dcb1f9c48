import datetime
import decimal
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality
from core_fits import PRODUCT_ROLES, fit_core

from leaffold import LeaffoldError, cli
from leaffold.config.reading import ReadConfig
from leaffold.demo import products
from leaffold.io import parquet
from leaffold.io.csv import reader, schema
from leaffold.io.csv.hints import ColumnHints
from leaffold.pipeline import local_predict
from leaffold.spark.io.discovery import open_local_table

ROLES_BY_TASK = {
    "binary": PRODUCT_ROLES,
    "multiclass": {"label": "category", "text": ["description"], "numeric": ["price"]},
    "regression": {"label": "price", "task": "regression", "text": ["description"], "numeric": ["rating"]},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    fitted = {
        task: fit_core(products(400), booster={"n_estimators": 10}, **roles) for task, roles in ROLES_BY_TASK.items()
    }
    for task, model in fitted.items():
        model.save(directory / task)
    return SimpleNamespace(directory=directory, by_task=fitted)


@pytest.fixture
def predict(models, tmp_path, monkeypatch):
    def run_predict(data, task="binary", is_local=True, out="scores"):
        monkeypatch.setattr(local_predict, "can_score_locally", lambda table: is_local)
        cli.run(["predict", f"--model={models.directory / task}", f"--data={data}", f"--out={tmp_path / out}"])
        return tmp_path / out

    return run_predict


def open_locally(path, **options):
    return open_local_table(str(path), ReadConfig(**options), ColumnHints(used_columns=[]))


def create_table_with_edge_types(row_count=40):
    table = pa.Table.from_pandas(products(row_count, seed=3), preserve_index=False)
    extra_columns = {
        "big.id": pa.array([2**62 + 1, None]),
        "cost": pa.array([decimal.Decimal("12345678901234567890.123"), None]),
        "nan": pa.array([float("nan"), None]),
        "tags": pa.array([["a", None], None]),
        "at": pa.array([datetime.datetime(9999, 12, 31), None], pa.timestamp("us", "UTC")),
    }
    return pa.table(
        dict(zip(table.column_names, table.columns, strict=True))
        | {name: pair.take(np.arange(row_count) % 2) for name, pair in extra_columns.items()}
    )


@pytest.mark.parametrize("task", ROLES_BY_TASK)
def test_parquet_output_matches_spark(spark, predict, tmp_path, task):
    pq.write_table(create_table_with_edge_types(), tmp_path / "plain.parquet")
    spark.read.parquet(str(tmp_path / "plain.parquet")).repartition(2).write.parquet(str(tmp_path / "data"))
    local_output, spark_output = (
        predict(tmp_path / "data", task, is_local, f"scores_{is_local}") for is_local in (True, False)
    )
    assert_df_equality(
        *(spark.read.parquet(str(out)).orderBy("product_id") for out in (local_output, spark_output)),
        allow_nan_equality=True,
    )


@pytest.mark.parametrize(("name", "delimiter"), [("rows.csv", ","), ("export.txt", ";"), ("rows.tsv", "\t")])
def test_csv_output_matches_spark(spark, predict, tmp_path, monkeypatch, name, delimiter):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 4096)
    monkeypatch.setattr(schema, "_BATCH_CHARACTERS", 1000)
    frame = products(90, seed=3).assign(zip="00501", at="2024-03-10 02:30:00", zoned="2024-03-10T02:30:00Z", late="1")
    frame.loc[3, "description"] = 'déjà "vu",\nagain; 上'
    frame.loc[89, "late"] = "1.5e3"
    content = frame.to_csv(sep=delimiter, decimal="," if delimiter == ";" else ".", lineterminator="\r\n")
    (tmp_path / name).write_bytes(content.rstrip().encode("utf-8-sig"))
    local_output, spark_output = (
        predict(tmp_path / name, "binary", is_local, f"scores_{is_local}") for is_local in (True, False)
    )
    assert pd.read_parquet(local_output).description.tolist() == frame.description.tolist()
    assert_df_equality(*(spark.read.parquet(str(out)).orderBy("product_id") for out in (local_output, spark_output)))


@pytest.mark.parametrize(
    ("ending", "message"),
    [(b"1,2\n", "line 7 has 2 cells"), (b'1,"open', "unclosed"), (b"caf\xc3", "line 7 is not UTF-8")],
)
def test_csv_error_gives_the_line_and_leaves_no_output(predict, tmp_path, ending, message):
    (tmp_path / "rows.csv").write_bytes(products(5).to_csv(index=False).encode() + ending)
    with pytest.raises(LeaffoldError, match=f"rows.csv: .*{message}"):
        predict(tmp_path / "rows.csv")
    assert not (tmp_path / "scores").exists()


def test_byte_order_mark_is_stripped_in_any_encoding(tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"\xef\xbb\xbfprice,venue\n1,caf\xe9\n")
    table = open_locally(tmp_path / "rows.csv", encoding="cp1252")
    assert pa.concat_tables(table.read_batches()).to_pylist() == [{"price": 1, "venue": "café"}]


def test_csv_columns_that_spark_could_not_read_back_are_refused(predict, tmp_path):
    products(5).assign(PRICE=1).to_csv(tmp_path / "rows.csv")
    with pytest.raises(LeaffoldError, match="'price' and 'PRICE'"):
        predict(tmp_path / "rows.csv")


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.csv.deflate", "rows.json"])
def test_other_text_files_have_no_local_reader(tmp_path, name):
    (tmp_path / name).write_text("a\n1\n")
    assert not open_locally(tmp_path / name, format="csv")


def test_other_columns_stay_exact_and_in_order_across_batches(models, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_BATCH_ROWS", 7)
    table = (
        create_table_with_edge_types(100)
        .drop_columns("nan")
        .append_column("ns", pa.array(range(100), pa.timestamp("ns")))
    )
    table = table.append_column("unsigned", pa.array([2**64 - 1] * 100, pa.uint64()))
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=30)
    scored = pq.read_table(predict(tmp_path / "data.parquet"))
    assert scored.select(table.column_names).equals(pq.read_table(tmp_path / "data.parquet"))
    expected = models.by_task["binary"].predict(products(100, seed=3))
    np.testing.assert_allclose(scored["probability"].to_pylist(), np.stack(expected.probability), atol=1e-6)


def test_directory_is_read_by_column_name_with_its_partitions(models, predict, tmp_path):
    frame = products(60, seed=3)
    for index, (category, rows) in enumerate(frame.groupby("category")):
        (directory := tmp_path / "data" / f"category={category}").mkdir(parents=True)
        rows = rows.drop(columns="category").astype({"clicked": "int8" if index else "int64"})
        (rows.iloc[:, ::-1].assign(late=1) if index else rows).to_parquet(directory / "part.parquet")
    (tmp_path / "data" / "README.md").write_text("notes")
    scored = pd.read_parquet(predict(tmp_path / "data")).sort_values("product_id")
    assert set(scored.columns) == {*frame.columns, "late", "prediction", "probability"}
    assert scored.late.isna().tolist() == (frame.category == "audio").tolist()
    expected = models.by_task["binary"].predict(frame)
    np.testing.assert_allclose(np.stack(scored.probability), np.stack(expected.probability), atol=1e-6)


def test_pandas_categories_are_scored_and_kept(models, predict, tmp_path):
    frame = products(60, seed=3).astype({"category": "category"})
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=7)
    scored = pd.read_parquet(predict(tmp_path / "data.parquet"))
    pd.testing.assert_frame_equal(scored, models.by_task["binary"].predict(frame), check_categorical=False)


def test_no_rows_give_an_empty_table_with_all_columns(predict, tmp_path):
    pq.write_table(create_table_with_edge_types().slice(0, 0), tmp_path / "data.parquet")
    scored = pq.read_table(predict(tmp_path / "data.parquet"))
    assert (scored.num_rows, scored.column_names) == (
        0,
        [*create_table_with_edge_types().column_names, "prediction", "probability"],
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"id,price\n"), "Cannot read .*data.parquet"),
        (lambda path: products(5).drop(columns="price").to_parquet(path), "lacks columns .* 'price'"),
        (lambda path: products(5).assign(Prediction=1).to_parquet(path), "column named 'Prediction'"),
        (lambda path: products(5).assign(price="dear").to_parquet(path), "'price' must hold numbers"),
        (
            lambda path: pq.write_table(
                create_table_with_edge_types().append_column("tags", create_table_with_edge_types()["nan"]), path
            ),
            "tags",
        ),
    ],
)
def test_invalid_input_is_reported_and_leaves_no_output(predict, tmp_path, write, message):
    write(tmp_path / "data.parquet")
    with pytest.raises(LeaffoldError, match=message):
        predict(tmp_path / "data.parquet")
    assert not (tmp_path / "scores").exists()


@pytest.mark.parametrize("other", ["_delta_log/0.json", "more.csv", "part-0001"])
def test_directory_with_other_data_files_has_no_local_reader(tmp_path, other):
    products(5).to_parquet(tmp_path / "data.parquet")
    assert open_locally(tmp_path)
    (tmp_path / other).parent.mkdir(exist_ok=True)
    (tmp_path / other).write_text("x")
    assert not open_locally(tmp_path)


def test_running_session_takes_precedence_over_local_scoring(spark, tmp_path):
    products(5).to_parquet(tmp_path / "data.parquet")
    assert not local_predict.can_score_locally(open_locally(tmp_path))


def test_unknown_format_is_rejected_before_reading(models, tmp_path):
    products(5).to_parquet(tmp_path / "data.parquet")
    arguments = [f"--model={models.directory}/binary", f"--data={tmp_path}/data.parquet", f"--out={tmp_path}/scores"]
    with pytest.raises(LeaffoldError, match=r"read\.format must be one of"):
        cli.run(["predict", *arguments, "--set", "read.format=text"])


def test_only_a_few_batches_are_read_ahead():
    batches = iter(range(10_000))
    results = local_predict._map_in_parallel(lambda batch: -batch, batches)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(batches) <= 6 + os.cpu_count()


@pytest.mark.parametrize("preamble", ["", "import sys; sys.modules['pyspark'] = None;"], ids=["no java", "no pyspark"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_command_needs_no_jvm(models, tmp_path, preamble, suffix):
    getattr(products(5), f"to_{suffix}")(tmp_path / f"data.{suffix}")
    command = [sys.executable, "-c", f"{preamble}from leaffold.cli import main; main()", "predict"]
    command += [f"--model={models.directory / 'binary'}", f"--data=data.{suffix}", "--out=scores"]
    subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, check=True)
    assert len(pd.read_parquet(tmp_path / "scores").prediction) == 5
