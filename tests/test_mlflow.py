import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from core_fits import PRODUCT_ROLES, fit_core
from processes import find_free_port, is_listening

import leaffold
from leaffold import LeaffoldError
from leaffold.demo import products

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")

from leaffold.mlflow import save_model  # noqa: E402
from leaffold.mlflow.tracking import Tracker  # noqa: E402

ROLES = PRODUCT_ROLES | {"numeric": ["price", "stock"], "categorical": ["category", "shelf"]}


def make_products(row_count, seed=0):
    """Return products with two informative integer columns: one numeric and one categorical."""
    frame = products(row_count, seed)
    return frame.assign(stock=(frame.rating * 10).astype(int), shelf=frame.rating.astype(int))


def make_products_with_nulls():
    frame = make_products(12, seed=4).astype({"stock": "Int64", "shelf": "Int64"})
    for index, name in enumerate(["description", "category", "price", "stock", "shelf"]):
        frame.loc[[index, 11], name] = None
    return frame


def assert_same_scores(actual, expected):
    assert list(actual.prediction) == list(expected.prediction)
    np.testing.assert_allclose(np.stack(actual.probability), np.stack(expected.probability), atol=1e-6)


@pytest.fixture(scope="module")
def saved_pyfunc(tmp_path_factory):
    model = fit_core(make_products(600), booster={"n_estimators": 30}, **ROLES)
    path = tmp_path_factory.mktemp("pyfunc") / "m"
    save_model(model, path)
    return model, path


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return mlflow.MlflowClient()


@pytest.mark.parametrize(
    "frame",
    [
        make_products(5),
        make_products_with_nulls(),
        make_products_with_nulls().astype({"stock": float, "shelf": float, "category": "category"}),
        make_products(1).assign(description=np.nan, stock=None),
    ],
    ids=["integers", "nullable", "floats and categories", "only nulls"],
)
def test_the_pyfunc_scores_as_the_model_does(saved_pyfunc, frame):
    model, path = saved_pyfunc
    assert_same_scores(mlflow.pyfunc.load_model(path).predict(frame), model.predict(frame))


def test_the_pyfunc_matches_categories_in_another_spelling(saved_pyfunc):
    model, path = saved_pyfunc
    frame = make_products(20)
    variant = frame.assign(category=frame.category.str.upper() + " ", shelf=frame.shelf.map("{:03}".format))
    assert_same_scores(mlflow.pyfunc.load_model(path).predict(variant), model.predict(frame))


def test_the_signature_names_the_inputs_and_refuses_a_missing_one(saved_pyfunc):
    pyfunc = mlflow.pyfunc.load_model(saved_pyfunc[1])
    assert set(pyfunc.metadata.get_input_schema().input_names()) == {
        "description",
        "price",
        "stock",
        "category",
        "shelf",
    }
    assert pyfunc.metadata.get_output_schema().input_names() == ["prediction", "probability"]
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs .*shelf"):
        pyfunc.predict(make_products(2).drop(columns="shelf"))


def test_a_regression_gives_one_column(tmp_path):
    model = fit_core(products(200), label="price", task="regression", numeric=["rating"], booster={"n_estimators": 5})
    save_model(model, tmp_path / "m")
    actual = mlflow.pyfunc.load_model(tmp_path / "m").predict(products(5))
    pd.testing.assert_frame_equal(actual, model.predict(products(5))[["prediction"]])


def test_the_pyfunc_has_no_pickle_and_requires_neither_leaffold_nor_spark(saved_pyfunc):
    files = [file for file in saved_pyfunc[1].rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    assert not [file for file in files if file.read_bytes().startswith(b"\x80")]
    requirements = (saved_pyfunc[1] / "requirements.txt").read_text()
    assert "numba==" in requirements and "leaffold" not in requirements and "pyspark" not in requirements
    assert "joblib==" in requirements and "threadpoolctl==" in requirements


@pytest.mark.slow
def test_a_fit_logs_parameters_metrics_the_report_and_the_model(spark, store):
    model = leaffold.fit(make_products(400), mlflow="shop", booster={"max_depth": 3}, leaves={"blocks": []}, **ROLES)
    (run,) = store.search_runs([store.get_experiment_by_name("shop").experiment_id])
    assert (run.info.status, run.data.params["booster.max_depth"]) == ("FINISHED", "[3]")
    assert run.data.metrics["holdout.auc"] == model.metrics["holdout"]["auc"]
    assert run.data.metrics["seconds.train"] > 0
    assert "<html" in mlflow.artifacts.load_text(f"runs:/{run.info.run_id}/report.html")
    pyfunc = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    assert_same_scores(pyfunc.predict(make_products_with_nulls()), model.predict(make_products_with_nulls()))
    assert mlflow.active_run() is None


@pytest.mark.slow
def test_the_first_fit_logs_to_the_callers_run_and_the_next_to_a_child(spark, store):
    with mlflow.start_run(experiment_id="0") as parent:
        for tree_count in (2, 3):
            leaffold.fit(
                make_products(100), mlflow=True, booster={"n_estimators": tree_count}, leaves={"blocks": []}, **ROLES
            )
        assert mlflow.active_run() is parent
    runs = {run.data.tags.get("mlflow.parentRunId"): run.data.params for run in store.search_runs(["0"])}
    assert {key: run["booster.n_estimators"] for key, run in runs.items()} == {None: "[2]", parent.info.run_id: "[3]"}


def test_an_unusable_store_is_refused_before_the_fit(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    with pytest.raises(LeaffoldError, match="Cannot use MLflow at nonsense"):
        Tracker("shop")


@pytest.mark.slow
def test_spark_udf_scores_as_the_model_does(spark, saved_pyfunc):
    model, path = saved_pyfunc
    frame = make_products_with_nulls()
    df = spark.createDataFrame(frame.astype(object).where(frame.notna(), None).values.tolist(), list(frame.columns))
    scored = df.withColumn("scores", mlflow.pyfunc.spark_udf(spark, str(path), env_manager="local")())
    assert_same_scores(scored.select("scores.*").toPandas(), model.predict(frame))


@pytest.mark.slow
def test_the_mlflow_server_scores_as_the_model_does(saved_pyfunc):
    import requests

    model, path = saved_pyfunc
    frame = make_products_with_nulls()
    port = find_free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", f"--model-uri={path}", "--env-manager=local"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    server = subprocess.Popen(
        [*command, "--host=127.0.0.1", f"--port={port}"], env=environment, cwd=path.parent, start_new_session=True
    )
    try:
        while server.poll() is None and not is_listening(port):
            time.sleep(0.5)
        with requests.Session() as client:
            client.trust_env = False
            for rows in (frame, frame[-1:]):
                body = {"dataframe_records": json.loads(rows.to_json(orient="records", double_precision=15))}
                response = client.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300)
                assert response.ok, response.text
                assert_same_scores(pd.DataFrame(response.json()["predictions"]), model.predict(rows))
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.mark.slow
def test_the_pyfunc_scores_with_only_its_requirements_installed(saved_pyfunc, tmp_path):
    model, path = saved_pyfunc
    python = tmp_path / "env" / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", f"--python={sys.executable}", tmp_path / "env"], check=True)
    subprocess.run([*uv, "pip", "install", f"--python={python}", "-r", path / "requirements.txt"], check=True)
    make_products_with_nulls().to_parquet(tmp_path / "rows.parquet")
    script = f"""import mlflow, pandas
mlflow.pyfunc.load_model({str(path)!r}).predict(pandas.read_parquet("rows.parquet")).to_parquet("scores.parquet")"""
    subprocess.run([python, "-I", "-c", script], cwd=tmp_path, check=True)
    assert_same_scores(pd.read_parquet(tmp_path / "scores.parquet"), model.predict(make_products_with_nulls()))
