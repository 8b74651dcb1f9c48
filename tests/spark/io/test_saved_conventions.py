"""At predict, a CSV column is read as it was in training, unless an option or an unambiguous value says otherwise."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import leaffold
from leaffold import cli
from leaffold.config.reading import ReadConfig
from leaffold.core.data.normalizer import Normalizer
from leaffold.io.csv.hints import ColumnHints
from leaffold.pipeline import local_predict
from leaffold.spark.io.discovery import open_local_table

HEADER = "amount\tarea\tday\tversion\n"


def read_first_row(tmp_path, lines, conventions, **options):
    path = tmp_path / "rows.tsv"
    path.write_text(lines)
    normalizer = Normalizer(dict.fromkeys(HEADER.split(), "numeric"), None, [], {}, {}, conventions)
    hints = ColumnHints(used_columns=["amount", "area", "day"], normalizer=normalizer)
    table = open_local_table(str(path), ReadConfig(**options), hints)
    return list(next(table.read_batches()).to_pylist()[0].values())


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ("85.000\t60\t01/02/2024\tx", {}, [85000, 60, date(2024, 2, 1), "x"]),
        ("85 000\t1,250\t01/02/2024\t1.5", {}, [85000, 1.25, date(2024, 2, 1), 1.5]),
        ("85.000\t60.5\t02/13/2024\tx", {}, [85, 60.5, date(2024, 2, 13), "x"]),
        ("85.000\t60\t01/02/2024\tx", {"decimal": "point", "day_first": False}, [85, 60, date(2024, 1, 2), "x"]),
    ],
)
def test_options_and_unambiguous_values_override_the_saved_conventions(tmp_path, row, options, expected):
    conventions = {"amount": "comma", "area": "comma", "day": "day"}
    for header in (HEADER, HEADER.upper()):
        assert read_first_row(tmp_path, header + row, conventions, **options) == expected


def test_columns_keep_different_conventions(tmp_path):
    conventions = {"amount": "comma", "area": "point", "day": "month"}
    actual = read_first_row(tmp_path, HEADER + "85.000\t60.5\t01/02/2024\tx", conventions)
    assert actual == [85000, 60.5, date(2024, 1, 2), "x"]


def test_the_command_scores_a_row_alone_as_in_its_training_file(spark, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    amounts = np.r_[85_000, 1_200_000, random.integers(1000, 90_000, 198)]
    days = pd.Timestamp("2024-02-01") + pd.to_timedelta(np.r_[0, random.integers(200, size=199)], "D")
    frame = pd.DataFrame(
        {
            "amount": [f"{amount:,}".replace(",", ".") for amount in amounts],
            "count": random.integers(9, size=200),
            "day": days.strftime("%d/%m/%Y"),
            "y": amounts > 40_000,
        }
    )
    frame.to_csv(tmp_path / "train.tsv", sep="\t", index=False)
    frame.head(1).rename(columns=str.title).to_csv(tmp_path / "row.tsv", sep="\t", index=False)
    settings = ["--set", "booster.n_estimators=10", "leaves.blocks=[]"]
    cli.run(["fit", f"--data={tmp_path}/train.tsv", "--label=y", f"--out={tmp_path}/fit", *settings])
    model = leaffold.load(tmp_path / "fit/model")
    conventions = model.fitted.featurizer.schema.normalizer.csv_conventions
    assert conventions == {"amount": "comma", "count": "comma", "day": "day"}
    expected = model.predict(frame.assign(amount=amounts, day=days)).probability[0]
    for is_local in (True, False):
        monkeypatch.setattr(local_predict, "can_score_locally", lambda table, is_local=is_local: is_local)
        output_directory = tmp_path / f"scores_{is_local}"
        cli.run(["predict", f"--model={tmp_path}/fit/model", f"--data={tmp_path}/row.tsv", f"--out={output_directory}"])
        row = pd.read_parquet(output_directory).iloc[0]
        assert (row.Amount, row.Day) == (85_000, date(2024, 2, 1))
        np.testing.assert_allclose(row.probability, expected)
