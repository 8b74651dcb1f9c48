"""End-to-end tests of the commands on files as spreadsheets and warehouses export them."""

import csv
import gzip
import io
import json
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import leaffold
from leaffold.cli import run
from leaffold.demo import products

FAST_OPTIONS = ["--set", "leaves.blocks=[]", "booster.n_estimators=15", "head.select=false", "text_model.C=1"]
LABEL = "label"
TEXT = "note.`text`"
PRICE = "price [€], net"


def run_fit(data, out):
    run(["fit", "--data", str(data), "--label", LABEL, "--out", str(out), *FAST_OPTIONS])
    return leaffold.load(out / "model")


def get_probabilities(frame):
    return np.stack(frame["probability"])


@pytest.fixture(scope="module")
def frame():
    source = products(400)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "order id": [f"{number:06}" for number in range(400)],
            TEXT: source["description"].str.replace(", ", ',\n"ok"; \\"') + " é 好",
            PRICE: source["price"],
            "features": source["category"].where(source.index % 9 > 0),
            "zip": rng.choice(["00501", "01002", "10001"], 400),
            "day": (pd.Timestamp("2024") + pd.to_timedelta(rng.integers(90, size=400), "D")).date,
            "new": source["rating"] > 3,
            "stars": source["clicked"] * 3 + rng.integers(1, 3, 400),
            LABEL: np.where(source["clicked"], "01", "007"),
        }
    )
    table.loc[::40, LABEL] = None
    return table


@pytest.fixture(scope="module")
def reference(spark, frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    frame.to_parquet(directory / "table.parquet")
    model = run_fit(directory / "table.parquet", directory / "fit")
    return SimpleNamespace(model=model, directory=directory / "fit")


def test_spreadsheet_export_gives_the_same_model_as_parquet(frame, reference, tmp_path, capsys):
    cells = frame.sample(frac=1, random_state=0)[frame.columns[::-1]].assign(
        **{PRICE: frame[PRICE].astype(str).str.replace(".", ","), "new": frame["new"].astype(str).str.upper()},
        day=[f"{day:%d.%m.%Y}" for day in frame["day"].sample(frac=1, random_state=0)],
    )
    rows = [[*row, ""] for row in [list(cells), *cells.fillna("").to_numpy().tolist()]]
    csv.writer(text := io.StringIO(), delimiter=";").writerows([["Orders"], [], *rows[:9], [""] * 10, *rows[9:]])
    (tmp_path / "export.csv.gz").write_bytes(gzip.compress(text.getvalue().encode("utf-8-sig")))
    model = run_fit(tmp_path / "export.csv.gz", tmp_path / "fit")
    assert (model.classes, model.metrics["roles"]) == (["007", "01"], reference.model.metrics["roles"])
    np.testing.assert_array_equal(
        get_probabilities(model.predict(frame)), get_probabilities(reference.model.predict(frame))
    )
    assert "Warning: 'stars' alone predicts 'label' with AUC 1.00" in capsys.readouterr().err


def test_outputs_have_the_warnings_ids_and_unlabelled_row_count(frame, reference):
    metrics = json.loads((reference.directory / "metrics.json").read_text())
    assert metrics["rows"]["unlabelled"] == 10
    assert [warning[:22] for warning in metrics["warnings"]] == ["'stars' alone predicts"]
    assert "&#39;stars&#39; alone predicts" in (reference.directory / "report.html").read_text()
    features = pd.read_parquet(reference.directory / "features").sort_values("order id", ignore_index=True)
    columns = ["order id", "zip", LABEL]
    pd.testing.assert_frame_equal(features[columns], frame.dropna(subset=LABEL)[columns].reset_index(drop=True))


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_file_format_and_extra_columns_change_no_prediction(frame, reference, tmp_path, suffix):
    new_frame = frame[frame.columns[::-1]].assign(day=frame["day"].astype(str), extra="01/02/2024")
    data = tmp_path / f"new.{suffix}"
    if suffix == "csv":
        new_frame.to_csv(data, index=False)
    else:
        new_frame.to_json(data, orient="records", lines=True)
    run(["predict", f"--model={reference.directory}/model", f"--data={data}", f"--out={tmp_path}/out", "--explain"])
    actual = pd.read_parquet(tmp_path / "out").sort_values("order id", ignore_index=True)
    expected = reference.model.explain(frame)
    columns = ["order id", "zip", LABEL, "prediction"]
    assert actual[columns].equals(expected[columns])
    assert set(actual["extra"]) == {"01/02/2024"}
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), rtol=1e-6)
    assert actual["contributions"][5] == pytest.approx(expected["contributions"][5], abs=1e-6)
    assert list(actual["words"][5][TEXT]) == expected["words"][5][TEXT]


def test_padded_codes_are_read_at_predict_as_they_were_at_fit(spark, tmp_path):
    table = pd.DataFrame({"store_id": np.arange(120) % 4, "x": np.arange(120) / 7, LABEL: np.arange(120) % 2})
    table.assign(store_id=table["store_id"].map("{:>4}".format)).to_csv(data := tmp_path / "padded.csv", index=False)
    run_fit(data, tmp_path / "fit")
    run(["predict", "--model", str(tmp_path / "fit/model"), "--data", str(data), "--out", str(tmp_path / "out")])
    scored = pd.read_parquet(tmp_path / "out")
    assert scored["prediction"].tolist() == scored[LABEL].tolist()


def test_warehouse_types_give_one_model_whether_ansi_is_on_or_off(spark):
    actual = []
    for ansi in ("true", "false"):
        session = spark.newSession()
        session.conf.set("spark.sql.ansi.enabled", ansi)
        settings = dict(session.sql("SET").collect())
        df = session.range(300).selectExpr(
            "if(id = 7, null, 9223372036854775807 - id) AS id",
            "cast(id % 3 - 1 AS decimal(38, 0)) AS `y.z`",
            "cast(if(id % 11 = 0, null, id % 3 + id / 1000) AS decimal(20, 3)) AS ``",
            "if(id % 5 = 0, null, 9007199254740993 + id % 4) AS shop_id",
            "array(double('inf'), double('-inf'), 1e300d, double('nan'))[int(id % 4)] AS huge",
            "if(id % 7 = 0, null, array('tag', concat('t', id % 3))) AS tags",
            "timestamp_seconds(1700000000 + id * 7919 % 300 * 4000) AS at",
            "named_struct('a', id) AS record",
            "null AS nothing",
            "array(sin(id), cos(id * 3), id % 3 / 2) AS embedding",
        )
        model = leaffold.fit(df, "y.z", leaves={"blocks": []}, booster={"n_estimators": 15}, head={"select": False})
        scored = model.predict(df)
        assert scored.select("id", "shop_id", "record").collect() == df.select("id", "shop_id", "record").collect()
        actual.append([(row["y.z"], row["prediction"], row["probability"]) for row in scored.collect()])
        assert dict(session.sql("SET").collect()) == settings
    assert actual[0] == actual[1]
    assert all(Decimal(prediction) == label for label, prediction, _ in actual[0])
    assert (repr(model.classes), set(model.metrics["ignored"])) == ("[-1, 0, 1]", {"record", "nothing"})
    for row in model.explain(df.limit(30)).collect():
        assert row["contributions"][f"embedding_score_{row['prediction']}"] != 0
