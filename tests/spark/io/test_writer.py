import pandas as pd
import pytest

from leaffold import LeaffoldError
from leaffold.io.output_directory import FIT_OUTPUTS, OutputDirectory
from leaffold.io.storage import Location
from leaffold.pipeline.checkpoints import DirectoryCheckpointStore
from leaffold.spark.execution.arrow_map import ArrowMapPlan
from leaffold.spark.io import writer


@pytest.fixture
def other_root(spark, tmp_path):
    """Makes fs.defaultFS a file system that keeps the paths below `tmp_path` in the returned directory."""
    (root := tmp_path / "other").mkdir()
    settings = {
        "fs.defaultFS": "viewfs://test/",
        "fs.viewfs.impl.disable.cache": "true",
        f"fs.viewfs.mounttable.test.link.{tmp_path}": root.as_uri(),
    }
    for key, value in settings.items():
        spark.conf.set(key, value)
    yield root
    for key in settings:
        spark.conf.unset(key)


def test_plain_path_is_local_whatever_the_default_file_system(spark, tmp_path, other_root):
    writer.commit_table(spark.range(3), OutputDirectory(Location.parse(tmp_path / "my scores"), overwrite=False))
    assert sorted(pd.read_parquet(tmp_path / "my scores").id) == [0, 1, 2]
    assert list(other_root.iterdir()) == []


def test_checkpoint_table_is_read_from_the_local_path(spark, tmp_path, other_root):
    output_directory = OutputDirectory(Location.parse(tmp_path / "fit"), overwrite=False, names=FIT_OUTPUTS)
    checkpoints = DirectoryCheckpointStore(spark, output_directory)
    df = spark.range(3).toDF("c0")  # A plan receives its columns by position.
    assert checkpoints.save_table("text", ArrowMapPlan(df, lambda batches: batches, df.schema)).count() == 3
    assert checkpoints.load_table("text").count() == 3


def test_table_written_elsewhere_does_not_replace_earlier_scores(spark, tmp_path, other_root, monkeypatch):
    directory = Location.parse(tmp_path / "scores")
    writer.commit_table(spark.range(3), OutputDirectory(directory, overwrite=False))
    monkeypatch.setattr(writer, "get_spark_uri", lambda spark, location: location.uri)
    with pytest.raises(LeaffoldError, match="the driver does not find it"):
        writer.commit_table(spark.range(5), OutputDirectory(directory, overwrite=True))
    assert len(pd.read_parquet(tmp_path / "scores")) == 3
