import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from leaffold import cli
from leaffold.demo import products

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    products(1200).to_csv(path := tmp_path_factory.mktemp("data") / "products.csv", index=False)
    return str(path)


@pytest.fixture(scope="module")
def full_fit(csv_path, tmp_path_factory):
    """Run the fit job in a subprocess. Return its output directory and the completed process."""
    out = tmp_path_factory.mktemp("full_fit")
    command = [sys.executable, JOBS / "fit.py", "--data", csv_path, "--label", "clicked", "--out", out]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return SimpleNamespace(directory=out, process=process)


def test_stdout_shows_roles_stages_and_metrics_and_no_spark_log(full_fit):
    result = full_fit.process
    for expected in ("text        description", "text scores", "Holdout", "log_loss"):
        assert expected in result.stdout
    assert result.stderr == ""


def test_the_stages_one_at_a_time_end_in_the_same_model(spark, csv_path, full_fit, tmp_path, capsys):
    arguments = ["--data", csv_path, "--label", "clicked", "--out", str(tmp_path)]
    cli.main(["text-features", *arguments, "--tfidf"])
    assert "description_score" in pd.read_parquet(tmp_path / "text_features")
    cli.main(["leaf-features", *arguments])
    assert "leaves_xgboost" in pd.read_parquet(tmp_path / "features")
    assert not (tmp_path / "model").exists()
    capsys.readouterr()
    cli.main(["train", *arguments])
    assert capsys.readouterr().out.count("has finished before") == 2
    staged, unstaged = (
        json.loads((out / "model/manifest.json").read_text())["files"] for out in (tmp_path, full_fit.directory)
    )
    assert staged == unstaged

    rows = spark.read.parquet(str(tmp_path / "tfidf")).orderBy("product_id").collect()
    actual = np.array([row.description_tfidf.toArray() for row in rows])
    oracle = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    expected = oracle.fit_transform(products(1200).description).toarray()
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


def test_predict_writes_every_row_and_column(spark, csv_path, full_fit, tmp_path):
    cli.main(["predict", "--model", str(full_fit.directory / "model"), "--data", csv_path, "--out", str(tmp_path)])
    scored = pd.read_parquet(tmp_path).sort_values("product_id", ignore_index=True)
    pd.testing.assert_frame_equal(scored.iloc[:, :-2], products(1200))
    assert (scored.prediction == scored.clicked).mean() > 0.7


@pytest.mark.parametrize("source", ["features", "raw"])
def test_compare_ranks_five_learners(spark, csv_path, full_fit, capsys, source):
    arguments = (
        ["--data", csv_path, "--label", "price"]
        if source == "raw"
        else ["--data", str(full_fit.directory / "features")]
    )
    cli.main(["compare", *arguments, "--set", "folds.count=2", "read.format=csv"])
    lines = capsys.readouterr().out.partition("rank")[2].splitlines()
    ranked = {line[6:25].strip(): float(line[25:].split()[0]) for line in lines[1:6]}
    assert set(ranked) == {"gradient boosting", "stumps", "AdaBoost", "random forest", "bagging"}
    assert list(ranked.values()) == sorted(ranked.values())
    assert ranked["stumps"] < (products(1200).price.std() if source == "raw" else np.log(2))
    assert "cannot be distributed" in lines[6]


def test_compare_rejects_a_label_that_differs_from_the_fitted_one(full_fit):
    with pytest.raises(SystemExit, match="made for the label 'clicked'"):
        cli.main(["compare", "--data", str(full_fit.directory / "features"), "--label", "price"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere.parquet"], "No file or directory matches 'nowhere.parquet'"),
        (["--set", "leaves.mdoe=hybrid"], "Did you mean 'mode'"),
        (["--set", "read.format=parqet"], "read.format must be one of .* Did you mean 'parquet'"),
        (["--set", "folds.count"], "KEY=VALUE"),
        (["--conf", "nowhere.yaml"], "no config file"),
        ([], "already exists"),
    ],
)
def test_invalid_arguments_give_a_one_line_error_and_change_nothing(csv_path, full_fit, arguments, message):
    before = {path: path.stat().st_mtime_ns for path in full_fit.directory.rglob("*")}
    with pytest.raises(SystemExit, match=message) as raised:
        cli.main(["fit", "--data", csv_path, "--label", "clicked", "--out", str(full_fit.directory), *arguments])
    assert "\n" not in raised.value.code
    assert {path: path.stat().st_mtime_ns for path in full_fit.directory.rglob("*")} == before
