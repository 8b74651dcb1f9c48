"""The PATH holds only stubs that record their calls, so nothing is really installed."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "ensure-java.sh"


def build_java_stub(version):
    return f"echo 'openjdk version \"{version}\" 2025-04-15' >&2"


def run_ensure_java(directory, programs, **environment):
    for name in ("bash", "sed", "cp"):
        (directory / name).symlink_to(shutil.which(name))
    for name, body in programs.items():
        (directory / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {directory}/calls\n{body}\n')
        (directory / name).chmod(0o755)
    result = subprocess.run(
        [directory / "bash", SCRIPT], env={"PATH": directory, **environment}, capture_output=True, text=True
    )
    return result, (directory / "calls").read_text() if (directory / "calls").exists() else ""


@pytest.mark.parametrize("version", ["17.0.15", "21", "25-ea"])
def test_a_recent_java_is_not_reinstalled(tmp_path, version):
    result, calls = run_ensure_java(tmp_path, {"java": build_java_stub(version), "apt-get": "", "id": "echo 0"})
    assert (result.returncode, result.stdout + result.stderr, "apt-get" in calls) == (0, "", False)


@pytest.mark.parametrize("manager", ["apt-get", "dnf", "pacman", "brew"])
@pytest.mark.parametrize("old_java", [{}, {"java": build_java_stub("1.8.0_402")}])
def test_root_gets_java_from_the_package_manager(tmp_path, manager, old_java):
    installer = f"cp {tmp_path}/new-java {tmp_path}/java"
    result, calls = run_ensure_java(
        tmp_path, {**old_java, "new-java": build_java_stub("17.0.1"), manager: installer, "id": "echo 0"}
    )
    assert result.returncode == 0
    assert f"{manager} " in calls


@pytest.mark.parametrize("sudo", [{}, {"sudo": "exit 1"}])
def test_without_root_access_it_prints_the_install_command(tmp_path, sudo):
    result, calls = run_ensure_java(tmp_path, {**sudo, "apt-get": "", "id": "echo 1000"})
    assert (result.returncode, "apt-get" in calls, result.stderr.count("\n")) == (1, False, 1)
    assert "sudo apt-get install" in result.stderr


def test_without_a_package_manager_it_suggests_conda(tmp_path):
    result, _ = run_ensure_java(tmp_path, {"id": "echo 0"})
    assert result.returncode == 1 and "conda install" in result.stderr


def test_a_wrong_java_home_is_named(tmp_path):
    result, _ = run_ensure_java(tmp_path, {"java": build_java_stub("21")}, JAVA_HOME=tmp_path / "gone")
    assert result.returncode == 1 and "JAVA_HOME" in result.stderr
