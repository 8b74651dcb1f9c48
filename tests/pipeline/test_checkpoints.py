import shutil
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import xgboost
from processes import FAST_SETTINGS
from pyspark.sql import functions as F

from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.demo import products
from leaffold.io.output_directory import FIT_OUTPUTS, OutputDirectory
from leaffold.io.storage import Location
from leaffold.pipeline.checkpoints import DirectoryCheckpointStore
from leaffold.pipeline.fit_job import FitJob
from leaffold.pipeline.spark_pipeline import create_spark_pipeline


def open_directory(path, overwrite=False):
    directory = OutputDirectory(Location.parse(path), overwrite, FIT_OUTPUTS)
    directory.validate()
    return directory


def run_stages(spark, path, text="t", leaves="l", overwrite=False):
    """Run two small stages with these fingerprints. Return the store, and the stages that were not skipped."""
    store = DirectoryCheckpointStore(spark, open_directory(path, overwrite))
    executed = []
    for stage, fingerprint, write, name in [
        ("text", text, store.save_table, "text"),
        ("leaves", leaves, store.write_output, "features"),
    ]:
        if fingerprint and store.load_result(stage, fingerprint) != [fingerprint]:
            write(name, spark.range(0, 2, 1, 2).withColumn("source", F.lit(fingerprint)))
            store.save_result(stage, fingerprint, [fingerprint])
            executed.append(stage)
    return store, executed


@pytest.fixture(scope="module")
def interrupted_directory(spark, tmp_path_factory):
    run_stages(spark, output_directory := tmp_path_factory.mktemp("interrupted"))
    return output_directory


@pytest.fixture
def output_directory(interrupted_directory, tmp_path):
    return shutil.copytree(interrupted_directory, tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "expected"), [({}, []), ({"leaves": "x"}, ["leaves"]), ({"text": "x"}, ["text", "leaves"])]
)
def test_a_stage_runs_again_if_it_or_an_earlier_one_has_changed(spark, output_directory, change, expected):
    store, executed = run_stages(spark, output_directory, **change)
    store.commit(finished=True)
    assert executed == expected
    assert list(pd.read_parquet(output_directory / "features").source) == [change.get("leaves", "l")] * 2
    assert sorted(path.name for path in output_directory.iterdir()) == ["_leaffold.json", "features"]


@pytest.mark.parametrize(
    ("deleted_pattern", "expected"),
    [("text/part-*", ["text", "leaves"]), ("leaves.zip", ["leaves"]), ("new/features/part-*", ["leaves"])],
)
def test_a_stage_that_has_lost_a_file_runs_again(spark, output_directory, deleted_pattern, expected):
    next((output_directory / "_leaffold_work").glob(deleted_pattern)).unlink()
    assert run_stages(spark, output_directory)[1] == expected


def test_a_published_stage_is_continued_but_replaced_only_on_request(spark, output_directory):
    run_stages(spark, output_directory)[0].commit(finished=False)
    assert run_stages(spark, output_directory)[1] == []
    with pytest.raises(LeaffoldError, match="--overwrite"):
        run_stages(spark, output_directory, leaves="x")
    assert run_stages(spark, output_directory, leaves="x", overwrite=True)[1] == ["leaves"]
    assert set(pd.read_parquet(output_directory / "features").source) == {"l"}


def test_staged_files_of_an_interrupted_run_are_not_published(spark, output_directory):
    (Location.parse(output_directory) / "_leaffold_work/new/model/head.ubj").write(b"half")
    run_stages(spark, output_directory, leaves=None)[0].commit(finished=False)
    assert sorted(path.name for path in output_directory.iterdir()) == ["_leaffold.json", "_leaffold_work"]


def test_table_with_another_jobs_file_is_not_published_and_is_rewritten(spark, output_directory):
    store, _ = run_stages(spark, output_directory)
    (output_directory / "_leaffold_work/new/features/part-other.parquet").touch()
    with pytest.raises(LeaffoldError, match="Another process changed"):
        store.commit(finished=True)
    assert run_stages(spark, output_directory)[1] == ["leaves"]


def test_leaf_features_keeps_only_a_model_of_the_same_data_and_config(spark, tmp_path):
    df = spark.createDataFrame(products(100)[["price", "rating", "clicked"]])

    def create_job(overwrite, **settings):
        config = make_config(None, {**FAST_SETTINGS, "label": "clicked", **settings})
        return FitJob(config, lambda: nullcontext((df, {})), [], tmp_path, None, overwrite)

    def list_outputs():
        return {path.name for path in tmp_path.iterdir() if not path.name.startswith("_")}

    create_job(overwrite=False).fit_model()
    create_job(overwrite=True).write_leaf_features()
    assert list_outputs() == {"features", "model", "metrics.json", "report.html"}
    create_job(overwrite=True, **{"booster.max_depth": 2}).write_leaf_features()
    assert list_outputs() == {"features"}
    create_job(overwrite=False, **{"booster.max_depth": 2}).fit_model()
    assert "model" in list_outputs()


def test_a_first_stage_that_fails_leaves_no_directory(spark, tmp_path):
    store = DirectoryCheckpointStore(spark, open_directory(tmp_path / "out"))
    store.load_result("text", "t")
    with pytest.raises(Exception, match="bad row"):
        store.save_table("text", spark.range(1).select(F.raise_error("bad row").cast("int").alias("id")))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_fit_skips_stages_only_for_the_same_data_config_and_leaf_model(spark, tmp_path):
    table = products(300)

    def train_external_model(depth):
        data = xgboost.DMatrix(table[["price", "rating"]], table.clicked)
        xgboost.train({"max_depth": depth}, data, 2).save_model(tmp_path / "external.json")

    def list_executed(frame, **settings):
        settings = {
            **FAST_SETTINGS,
            "label": "clicked",
            "leaves.blocks": [{"model": str(tmp_path / "external.json")}],
            **settings,
        }
        directory = open_directory(tmp_path / "out", overwrite=True)
        pipeline = create_spark_pipeline(spark.createDataFrame(frame), make_config(None, settings), directory)
        pipeline.run_leaf_stage(*pipeline.run_text_stage())
        pipeline.commit_outputs(finished=False)
        return ["text" in pipeline.timer.seconds, "leaves_fit" in pipeline.timer.seconds]

    train_external_model(depth=2)
    assert list_executed(table) == [True, True]
    assert list_executed(table[::-1], **{"booster.max_depth": 2}) == [False, False]
    train_external_model(depth=3)
    assert list_executed(table) == [False, True]
    assert list_executed(table, **{"folds.count": 3}) == [True, True]
    swapped = table.assign(price=np.r_[table.price[1], table.price[0], table.price[2:]])
    assert list_executed(swapped, **{"folds.count": 3}) == [True, True]
