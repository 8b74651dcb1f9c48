"""A real Spark Connect server. The client runs in a subprocess, since this process may have a classic session."""

import os
import sys

import numpy as np
import pandas as pd
import pyspark
import pytest
from core_fits import PRODUCT_ROLES, fit_core
from language_models import require_language_extra, save_shallow_minilm
from processes import (
    FAST_JVM_START,
    FAST_OPTIONS,
    FAST_SETTINGS,
    build_environment,
    find_free_port,
    is_listening,
    run_command,
    start_process,
    wait_until,
)

import leaffold
from leaffold.demo import products

PYSPARK_DIRECTORY = os.path.dirname(pyspark.__file__)
pytest.importorskip("grpc")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 comes without the server"),
]

CLIENT_PROGRAM = f"""
from os.path import abspath
import pandas as pd, leaffold
from leaffold.spark.cluster.session import get_session

spark = get_session()
assert ".connect." in type(spark).__module__
before = spark.conf.getAll
df = spark.read.parquet(abspath("products.parquet"))
model = leaffold.fit(df, "clicked", workers=2, **{FAST_SETTINGS})
model.save("model")
model.predict(df).write.parquet(abspath("scores.parquet"))
model.transform(df).write.parquet(abspath("features.parquet"))
leaffold.fit(pd.read_parquet("products.parquet"), "clicked", workers=2, **{FAST_SETTINGS}).save("from_pandas")
assert spark.conf.getAll == before
"""


@pytest.fixture(scope="module")
def connect_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    port = find_free_port()
    settings = {"connect.grpc.binding.address": "127.0.0.1", "connect.grpc.binding.port": port, "ui.enabled": "false"}
    command = [f"{PYSPARK_DIRECTORY}/bin/spark-submit", "--master", "local[2]", "--driver-java-options", FAST_JVM_START]
    command += [part for key, value in settings.items() for part in ("--conf", f"spark.{key}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    environment = build_environment(
        SPARK_HOME=PYSPARK_DIRECTORY, SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable
    )
    with open(directory / "log", "w") as log, start_process(command, cwd=directory, env=environment, stdout=log):
        wait_until(lambda: is_listening(port))
        yield build_environment(SPARK_REMOTE=f"sc://127.0.0.1:{port}")


def get_probabilities(frame):
    return np.stack(frame.sort_values("product_id").probability)


def test_python_calls_need_no_output_directory(connect_environment, tmp_path):
    (table := products(600)).to_parquet(tmp_path / "products.parquet")
    assert "on 2 workers" in run_command([sys.executable, "-c", CLIENT_PROGRAM], cwd=tmp_path, env=connect_environment)
    scores = get_probabilities(pd.read_parquet(tmp_path / "scores.parquet"))
    model = leaffold.load(tmp_path / "model")
    np.testing.assert_allclose(scores, get_probabilities(model.predict(table)), atol=1e-6)
    np.testing.assert_allclose(
        scores, get_probabilities(leaffold.load(tmp_path / "from_pandas").predict(table)), atol=1e-6
    )
    features = pd.read_parquet(tmp_path / "features.parquet").sort_values("product_id")
    expected = model.transform(table).leaves_xgboost
    assert features.leaves_xgboost.isna().tolist() == expected.isna().tolist()
    np.testing.assert_array_equal(np.stack(features.leaves_xgboost.dropna()), np.stack(expected.dropna()))


def test_a_model_larger_than_a_request_scores_and_is_sent_once(connect_environment, tmp_path):
    (table := products(200)).to_parquet(tmp_path / "products.parquet")
    fit_core(table, **PRODUCT_ROLES, booster={"n_estimators": 5}).save(tmp_path / "model")
    script = """
from os.path import abspath
import leaffold, numpy
from leaffold.spark.execution import broadcast
from leaffold.spark.cluster.session import get_session
model, df = leaffold.load("model"), get_session().read.parquet(abspath("products.parquet"))
model.metrics["padding"] = numpy.zeros(140 * 2**20, "uint8")
model.predict(df).write.parquet(abspath("scores.parquet"))
model.explain(df).write.parquet(abspath("explained.parquet"))
print("files", len(broadcast._UPLOADED_ARTIFACTS))
"""
    assert "files 1\n" in run_command([sys.executable, "-c", script], cwd=tmp_path, env=connect_environment)
    expected = get_probabilities(leaffold.load(tmp_path / "model").predict(table))
    for name in ("scores.parquet", "explained.parquet"):
        np.testing.assert_allclose(get_probabilities(pd.read_parquet(tmp_path / name)), expected, atol=1e-6)


def test_a_small_csv_takes_a_task_per_core(connect_environment, tmp_path):
    products(50).to_csv(tmp_path / "products.csv", index=False)
    script = """
from leaffold.config.reading import ReadConfig
from leaffold.spark.io.reader import read_table
from leaffold.spark.cluster.session import get_session
df = read_table(get_session(), "products.csv", ReadConfig())
print("tasks", df.selectExpr("spark_partition_id()").distinct().count())
"""
    assert "tasks 2\n" in run_command([sys.executable, "-c", script], cwd=tmp_path, env=connect_environment)


def test_the_commands_fit_and_predict(connect_environment, tmp_path):
    (table := products(600)).to_parquet(tmp_path / "products.parquet")
    for command in (
        ["fit", "--label", "clicked", "--out", "fit", *FAST_OPTIONS],
        ["predict", "--model", "fit/model", "--out", "scores"],
    ):
        run_command(
            [sys.executable, "-m", "leaffold", *command, "--data", "products.parquet"],
            cwd=tmp_path,
            env=connect_environment,
        )
    assert len(pd.read_parquet(tmp_path / "fit/features")) == len(table)
    expected = get_probabilities(leaffold.load(tmp_path / "fit/model").predict(table))
    np.testing.assert_allclose(get_probabilities(pd.read_parquet(tmp_path / "scores")), expected, atol=1e-6)


def test_a_language_models_weights_are_sent_in_the_request(connect_environment, tmp_path):
    require_language_extra()
    (table := products(300)).to_parquet(tmp_path / "products.parquet")
    model = f"language_model.name={save_shallow_minilm(tmp_path / 'weights')}"
    job = ["fit", "--data", "products.parquet", "--label", "clicked", "--out", "fit", *FAST_OPTIONS, model]
    run_command([sys.executable, "-m", "leaffold", *job], cwd=tmp_path, env=connect_environment)
    written = pd.read_parquet(tmp_path / "fit/features").sort_values("product_id").description_lm_score
    actual = leaffold.load(tmp_path / "fit/model").transform(table).description_lm_score
    np.testing.assert_allclose(actual, written, atol=1e-5)
