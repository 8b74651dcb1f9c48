"""Configs and models on a real S3 server: SeaweedFS on 127.0.0.1. Nothing here may contact AWS."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import FAST_SETTINGS, find_free_port, is_listening, run_command, start_process, wait_until
from pyarrow import fs

import leaffold
from leaffold import LeaffoldError
from leaffold.demo import products
from leaffold.io.config_file import load_config
from leaffold.io.storage import Location

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")]


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seaweedfs")
    identity = {"name": "tests", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{component}.port{suffix}": find_free_port()
        for component in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": directory, "s3.config": directory / "s3.json", **ports}
    options |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 100}
    command = ["weed", "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with pytest.MonkeyPatch.context() as patch, open(directory / "log", "w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "ENDPOINT_URL": endpoint,
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": "key",
            "SECRET_ACCESS_KEY": "secret",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        with start_process(command, cwd=directory, stdout=log):
            wait_until(lambda: is_listening(ports["s3.port"]))
            filesystem = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)

            def accepts_writes():
                with suppress(OSError):
                    filesystem.create_dir("bucket")
                    with filesystem.open_output_stream("bucket/ready") as stream:
                        return stream.write(b"yes")

            wait_until(accepts_writes)
            yield filesystem


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_a_config_is_read_from_a_bucket(server, scheme):
    with server.open_output_stream("bucket/my configs/50%.yaml") as stream:
        stream.write(b"label: clicked\nfolds: {count: 3}")
    assert load_config(f"{scheme}://bucket/my configs/50%.yaml").folds.count == 3


def test_a_model_is_saved_replaced_and_loaded_under_the_same_rules_as_on_disk(server):
    frame = pd.read_parquet(FIXTURES / "rows.parquet")
    uri = "s3a://bucket/models/one"
    first, second = (leaffold.load(FIXTURES / task / "model") for task in ("multiclass", "regression"))
    first.save(uri)
    (Location.parse(uri) / "card.md").write(b"user")
    with pytest.raises(LeaffoldError, match="already exists"):
        second.save(uri)
    assert leaffold.load(uri).classes == first.classes
    second.save(uri, overwrite=True)
    np.testing.assert_array_equal(leaffold.load(uri).predict(frame).prediction, second.predict(frame).prediction)
    model_files = json.loads((Location.parse(uri) / "manifest.json").read())["files"]
    assert Location.parse(uri).list_files() == sorted([*model_files, "manifest.json", "card.md"])
    server.delete_file("bucket/models/one/arrays/0.npy")
    with pytest.raises(LeaffoldError, match=r"s3a://bucket/models/one/arrays/0\.npy is missing"):
        leaffold.load(uri)


def test_the_command_scores_with_a_model_from_a_bucket(tmp_path):
    leaffold.load(FIXTURES / "binary/model").save("s3://bucket/served")
    options = ["--model", "s3://bucket/served", "--data", FIXTURES / "rows.parquet", "--out", tmp_path / "scores"]
    run_command([sys.executable, "-m", "leaffold", "predict", *options])
    actual = pd.read_parquet(tmp_path / "scores")
    expected = pd.read_parquet(FIXTURES / "binary/predict.parquet")
    np.testing.assert_allclose(np.stack(actual.probability), np.stack(expected.probability), atol=1e-5)


def test_missing_file_or_wrong_key_gives_a_one_line_error(monkeypatch):
    with pytest.raises(LeaffoldError, match="no config file at s3://bucket/none"):
        load_config("s3://bucket/none.yaml")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(LeaffoldError, match=r"^Cannot reach s3://bucket/ready.*ACCESS_DENIED[^\n]*$"):
        load_config("s3://bucket/ready")


def test_missing_spark_connector_is_reported_before_fitting(spark):
    with pytest.raises(LeaffoldError, match=r"connector.*S3AFileSystem"):
        leaffold.fit(products(50), "clicked", out="s3a://bucket/fit", **FAST_SETTINGS)
    assert Location.parse("s3://bucket/fit").list_files() == []
