import numpy as np
import pandas as pd
from processes import (
    FAST_OPTIONS,
    TWO_EXECUTORS,
    build_environment,
    build_submit_command,
    create_spark_home,
    run_command,
)
from sklearn.metrics import roc_auc_score

import leaffold
from leaffold.demo import products


def test_two_executors_fit_one_model_together(tmp_path):
    (table := products(1500)).to_parquet(tmp_path / "products.parquet")
    job = ["jobs/fit.py", "--data", "products.parquet", "--label", "clicked", "--out", "fit", *FAST_OPTIONS]
    output = run_command(
        build_submit_command("--master", TWO_EXECUTORS, *job, "workers=2"),
        cwd=tmp_path,
        env=build_environment(SPARK_HOME=create_spark_home(tmp_path)),
    )
    assert output.count("on 2 workers") >= 2
    assert not any(marker in output for marker in ("INFO", "WARN", "log4j"))

    model = leaffold.load(tmp_path / "fit/model")
    features = pd.read_parquet(tmp_path / "fit/features")
    assert sorted(features.product_id) == list(table.product_id)
    # The model comes from worker 0 alone, so this holds only if the other worker had the same weights.
    written = features[features.split == "train"].set_index("product_id").description_score
    np.testing.assert_allclose(model.transform(table).description_score[written.index], written, atol=1e-5)
    new_rows = products(1000, seed=5)
    assert roc_auc_score(new_rows.clicked, np.stack(model.predict(new_rows).probability)[:, 1]) > 0.75
