import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from processes import FAST_SETTINGS
from pyspark.sql import functions as F
from pyspark.sql import types as T

import leaffold
from leaffold import LeaffoldError
from leaffold.demo import products
from leaffold.pipeline import head_stage, text_stage
from leaffold.spark.cluster.allocation import WorkerAllocation
from leaffold.spark.cluster.failures import translate_spark_errors
from leaffold.spark.execution.barrier import collect_result, run_on_workers, select_rows


def test_workers_allreduce_and_return_their_rows(spark):
    def run_worker(table, communicator):
        total = communicator.allreduce_sum([table["id"].to_numpy().sum()])
        return pa.table({"id": table["id"]}), [total, communicator.allgather(communicator.rank)]

    fields = [T.StructField("id", T.LongType())]
    output = (
        run_on_workers(spark.range(100), run_worker, WorkerAllocation(2), F.col("id"), fields)
        .to_dataframe()
        .localCheckpoint()
    )
    total, ranks = collect_result(output)
    assert (total[0], ranks) == (4950, [0, 1])
    assert sorted(row.id for row in select_rows(output).collect()) == list(range(100))


def test_one_workers_error_ends_the_stage_with_a_one_line_message(spark):
    def run_worker(table, communicator):
        if communicator.rank == 1:
            raise LeaffoldError("Row 7 is wrong.")
        return None, communicator.allreduce_sum([1])

    with pytest.raises(LeaffoldError, match=r"^Row 7 is wrong\.$"), translate_spark_errors():
        collect_result(run_on_workers(spark.range(10), run_worker, WorkerAllocation(2), F.col("id"), []))


@pytest.mark.parametrize(
    ("label", "empty_rank", "settings"),
    [
        ("clicked", 0, {}),
        pytest.param("category", 1, {}, marks=pytest.mark.slow),
        pytest.param("price", 0, {"time": "day"}, marks=pytest.mark.slow),
        pytest.param("clicked", 0, {"head.kind": "linear", "group": "day", "weight": "rating"}, marks=pytest.mark.slow),
    ],
)
def test_a_worker_without_rows_gives_nearly_the_same_model(spark, monkeypatch, label, empty_rank, settings):
    table = products(600).assign(
        day=np.arange(600) // 10,
        seller=[f"s{row % 50}" for row in range(600)],
        listed=pd.date_range("2024-01-01", periods=600),
    )
    one_worker_model = leaffold.fit(table, label, workers=1, **FAST_SETTINGS, **settings)

    other_worker_key = spark.range(20).where(F.pmod(F.hash("id"), F.lit(2)) != empty_rank).first().id

    def run_with_empty_worker(df, function, allocation, partition_key, *args, **kwargs):
        return run_on_workers(df, function, allocation, F.lit(other_worker_key).cast("long"), *args, **kwargs)

    for stage in (text_stage, head_stage):
        monkeypatch.setattr(stage, "run_on_workers", run_with_empty_worker)
    two_worker_model = leaffold.fit(table, label, workers=2, **FAST_SETTINGS, **settings)

    scores = [model.transform(table).filter(like="description_score") for model in (one_worker_model, two_worker_model)]
    assert scores[0].shape[1] > 0
    np.testing.assert_allclose(*scores, rtol=0.02, atol=0.02)
    output = "probability" if one_worker_model.classes else "prediction"
    first, second = (np.stack(model.predict(table)[output]).ravel() for model in (one_worker_model, two_worker_model))
    assert np.corrcoef(first, second)[0, 1] > 0.9


def test_a_fit_that_spills_gives_the_same_model(spark, capsys):
    table = products(600).assign(notes=lambda rows: rows.description.str.upper().where(rows.price > 20))
    table = table.assign(description=table.description * 300, code=[None, "007", "é"] * 200)
    settings = {"label": "clicked", "text": ["description", "notes"], "workers": 2, **FAST_SETTINGS}
    df = spark.createDataFrame(table)
    in_memory = leaffold.fit(df, **settings)
    assert "spilling" not in capsys.readouterr().out
    spark.conf.set("spark.leaffold.memory", "10m")
    try:
        spilled = leaffold.fit(df, **settings)
    finally:
        spark.conf.unset("spark.leaffold.memory")
    assert capsys.readouterr().out.count("spilling to disk") == 2
    np.testing.assert_array_equal(*(np.stack(model.predict(table).probability) for model in (in_memory, spilled)))


def test_workers_agree_on_the_most_frequent_categories_without_exchanging_all(spark):
    def run_worker(table, communicator):
        from unittest.mock import patch

        from leaffold.core.data import schema

        with patch.object(schema, "MAX_CATEGORIES", 12):
            return None, schema.fit_schema(
                table, {"few": "categorical", "many": "categorical"}, communicator
            ).categories

    many = [f"v{size:02}" for size in range(20, 30) for _ in range(size)] + [f"rare{index}" for index in range(500)]
    table = pd.DataFrame({"many": many, "id": range(len(many))}).assign(few=lambda f: f.id.clip(upper=11).astype(str))
    categories = collect_result(
        run_on_workers(spark.createDataFrame(table), run_worker, WorkerAllocation(2), F.col("id"), [])
    )
    assert categories["few"] == ["11", *sorted(map(str, range(11)))]
    assert (categories["many"][:10], len(categories["many"])) == ([f"v{size}" for size in range(29, 19, -1)], 12)


@pytest.mark.parametrize("writes_output", [False, True])
def test_one_worker_trains_the_head_after_two_scored_the_text(spark, monkeypatch, capsys, tmp_path, writes_output):
    monkeypatch.setattr("leaffold.pipeline.text_stage._ROWS_PER_WORKER", 100)
    model = leaffold.fit(products(600), "clicked", out=tmp_path / "fit" if writes_output else None, **FAST_SETTINGS)
    output = capsys.readouterr().out
    assert "text scores, on 2 workers" in output and "head, on 1 worker" in output
    assert model.metrics["holdout"]["auc"] > 0.7


def test_three_rows_fit_on_two_workers(spark):
    table = pd.DataFrame({"note": ["good one", "bad one", "good too"], "size": [1, 2, 3], "label": [1, 0, 1]})
    model = leaffold.fit(table, "label", text="note", numeric="size", workers=2, **FAST_SETTINGS)
    assert np.allclose(np.stack(model.predict(table).probability).sum(axis=1), 1)
