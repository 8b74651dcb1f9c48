import importlib
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from leaffold.io.config_file import load_config

ROOT = Path(__file__).parents[2]


@pytest.fixture
def submit(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("LEAFFOLD_BUILD", str(tmp_path / "build"))
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module("submit")
    # Building the archive is slow; tests/test_standalone.py covers it.
    monkeypatch.setattr(module.shipping, "build_environment_archive", lambda extras: Path("/packed.tar.gz"))
    return module


def prepare_submission(submit, command_line, **environment):
    """Return the settings, the job and the environment that spark-submit receives."""
    submission = submit.parse_submission(submit.prepare_command(command_line.split(), environment)[1:], environment)
    return submission.settings, submission.job, environment


def uri_to_path(uri):
    return Path(unquote(urlparse(uri).path))


@pytest.mark.parametrize("master", ["", "--master local[3]", "--master=local", "-c spark.master=local[2,2]"])
def test_a_local_master_packs_nothing_and_stays_on_loopback(submit, tmp_path, master):
    settings, job, environment = prepare_submission(submit, f"{master} jobs/fit.py --conf a.yaml")
    assert job == [str(ROOT / "jobs/fit.py"), "--conf", "a.yaml"]
    assert settings["spark.driver.bindAddress"] == environment["SPARK_LOCAL_IP"] == "127.0.0.1"
    assert not (tmp_path / "build").exists()


def test_the_users_options_are_passed_and_override_the_defaults(submit, tmp_path):
    (tmp_path / "my.conf").write_text("# note\nspark.ui.enabled\nspark.ui.enabled = true\nspark.empty\n\nspark.a b\n")
    command_line = (
        "--verbose --name run --driver-memory 3g --properties-file my.conf --driver-java-options -XX:+UseG1GC j.py"
    )
    assert submit.prepare_command(command_line.split(), {})[1:10] == command_line.split()[:-1]
    settings, *_ = prepare_submission(submit, command_line)
    assert [settings[f"spark.{key}"] for key in ("driver.memory", "ui.enabled", "a")] == ["3g", "true", "b"]
    assert settings["spark.driver.extraJavaOptions"].count("GC") == 1


def test_a_cluster_gets_the_package_and_libraries_in_addition_to_the_users_files(submit):
    command_line = "--master spark://head:7077 --py-files mine.zip --conf spark.archives=mine.tgz jobs/fit.py"
    settings, _, environment = prepare_submission(submit, command_line)
    package, user_file = settings["spark.submit.pyFiles"].split(",")
    assert user_file == "mine.zip" and "leaffold/api.py" in zipfile.ZipFile(uri_to_path(package)).namelist()
    assert settings["spark.archives"] == "file:///packed.tar.gz#leaffold-environment,mine.tgz"
    assert "SPARK_LOCAL_IP" not in environment and "spark.driver.host" not in settings


def test_the_package_is_built_once_per_content(submit, tmp_path, monkeypatch):
    (source := tmp_path / "leaffold").mkdir()
    monkeypatch.setattr(submit.shipping, "find_package_directory", lambda package: source)
    (source / "a.py").write_text("one")
    first = submit.shipping.build_package_zip()
    modified_time = first.stat().st_mtime_ns
    assert submit.shipping.build_package_zip().stat().st_mtime_ns == modified_time
    (source / "a.py").write_text("two")
    assert submit.shipping.build_package_zip() != first


def test_a_named_worker_python_needs_no_libraries(submit):
    settings, *_ = prepare_submission(submit, "--master yarn jobs/fit.py", PYSPARK_PYTHON="/opt/ml/bin/python")
    assert "spark.archives" not in settings and "spark.pyspark.python" not in settings


@pytest.mark.parametrize("cluster", ["yarn", "kubernetes"])
@pytest.mark.parametrize("option", ["--conf my#1.yaml", "--conf=my#1.yaml"])
def test_cluster_deploy_mode_gets_the_config_shipped(submit, tmp_path, cluster, option):
    (tmp_path / "my#1.yaml").write_text("label: clicked")
    command_line = f"--properties-file conf/{cluster}.conf --deploy-mode cluster jobs/fit.py {option}"
    settings, job, _ = prepare_submission(submit, command_line)
    shipped = uri_to_path(settings["spark.files"])
    assert shipped.read_text() == "label: clicked" and job[-1].removeprefix("--conf=") == shipped.name
    assert "spark.pyspark.driver.python" not in settings


def test_a_shipped_json_config_is_still_read_as_json(submit, tmp_path):
    (tmp_path / "task.JSON").write_text('{\n\t"label": "clicked"\n}')
    assert load_config(submit.shipping.copy_config(tmp_path / "task.JSON")).label == "clicked"
