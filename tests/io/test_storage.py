import pytest

from leaffold import LeaffoldError
from leaffold.io.storage import Location, split_uri


@pytest.mark.parametrize(
    ("uri", "store", "path"),
    [
        ("s3://bucket/a b/50%/", "s3://bucket", "/a b/50%"),
        ("s3a://bucket/a", "s3://bucket", "/a"),
        ("S3N://bucket", "s3://bucket", ""),
        ("gs://bucket/a", "gs://bucket", "/a"),
        ("abfss://box@account.dfs.core.windows.net/a", "abfss://box@account.dfs.core.windows.net", "/a"),
        ("hdfs://namenode:8020/a", "hdfs://namenode:8020", "/a"),
        ("hdfs:///a", "hdfs://default", "/a"),
        ("hdfs:/a", "hdfs://default", "/a"),
        ("file:/a", "", "/a"),
        ("file:///a", "", "/a"),
        ("dbfs:/Volumes/main/shop/files/a", "", "/Volumes/main/shop/files/a"),
        ("/Volumes/main/shop/files/a", "", "/Volumes/main/shop/files/a"),
        ("dbfs:/tmp/a", "", "/dbfs/tmp/a"),
    ],
)
def test_a_uri_splits_into_its_store_and_path(uri, store, path):
    assert split_uri(uri) == (store, path)


@pytest.mark.parametrize("prefix", ["", "file:", "file://"])
def test_file_name_and_content_round_trip(tmp_path, prefix):
    (Location.parse(f"{prefix}{tmp_path}/é 50%") / "a.json.gz").write(b"plain")
    assert (tmp_path / "é 50%" / "a.json.gz").read_bytes() == b"plain"
    assert Location.parse(f"{prefix}{tmp_path}").list_files() == ["é 50%/a.json.gz"]


@pytest.mark.parametrize(("uri", "message"), [("", "empty"), ("file://out/a", "three slashes"), ("xyz://a/b", "xyz")])
def test_invalid_location_is_rejected(uri, message):
    with pytest.raises(LeaffoldError, match=message):
        Location.parse(uri)


def test_write_error_names_the_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LeaffoldError, match=r"Cannot write .*file/a"):
        Location.parse(tmp_path / "file/a").write(b"")
