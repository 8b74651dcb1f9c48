import numpy as np
import pandas as pd
import pytest
from core_fits import PRODUCT_ROLES, fit_core

from leaffold.demo import products


def assign_label(frame, class_count):
    return frame.assign(clicked=frame.product_id % class_count) if class_count > 2 else frame


# With 40 classes the UDF returns the probabilities as packed bytes, and with 2 as struct fields.
@pytest.mark.parametrize("class_count", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_a_stream_gets_the_scores_of_a_batch_across_restarts(spark, tmp_path, class_count):
    model = fit_core(assign_label(products(400), class_count), booster={"n_estimators": 3}, **PRODUCT_ROLES)
    new_rows = products(30, seed=5).drop(columns="clicked")
    new_rows.loc[::7, ["description", "price"]] = None
    (input_directory := tmp_path / "arrivals").mkdir()
    schema = "product_id long, description string, category string, price double, rating double"

    for batches in ([new_rows[:1], new_rows[:0]], [new_rows[1:]]):
        for batch in batches:
            batch.astype({"description": "string", "category": "string"}).to_parquet(
                input_directory / f"{len(batch)}.parquet"
            )
        stream = spark.readStream.schema(schema).option("maxFilesPerTrigger", 1).parquet(str(input_directory))
        writer = model.predict(stream).writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
        assert writer.trigger(availableNow=True).start(str(tmp_path / "scores")).awaitTermination(300)

    scored = pd.read_parquet(tmp_path / "scores").sort_values("product_id")
    expected = model.predict(new_rows)
    assert scored.prediction.tolist() == expected.prediction.tolist()
    np.testing.assert_allclose(np.stack(scored.probability), np.stack(expected.probability), atol=1e-6)
