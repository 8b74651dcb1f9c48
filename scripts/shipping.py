"""The files that ./spark-submit.sh sends to a cluster. Each is named by a hash of its content, and built once."""

import hashlib
import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
_DRIVER_ONLY_EXTRAS = {"dev", "mlflow", "spark"}
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
# The archive holds libraries but no interpreter, so this script runs whichever one is on the worker's PATH.
_LAUNCHER = f"""#!/bin/sh
python=${{LEAFFOLD_WORKER_PYTHON:-$(command -v {_PYTHON} || command -v python3)}}
export PYTHONPATH="$(cd "$(dirname "$0")" && pwd)/packages${{PYTHONPATH:+:$PYTHONPATH}}"
exec "${{python:-{_PYTHON}}}" -s "$@"
"""


def build_package_zip() -> Path:
    """Return a zip of the leaffold package, for `--py-files`."""
    directory = find_package_directory("leaffold")
    content_by_name = {
        str(file.relative_to(directory.parent)): file.read_bytes()
        for file in sorted(directory.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }

    def write_zip(target: Path) -> None:
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in content_by_name.items():
                archive.writestr(name, content)

    return _build_cached("leaffold", ".zip", content_by_name, write_zip)


def build_environment_archive(extras: str | None) -> Path:
    """Return an archive of the driver's installed libraries. `extras` is comma-separated; None means all installed."""
    valid_extras = set(metadata.metadata("leaffold").get_all("Provides-Extra", []))
    worker_extras = valid_extras - _DRIVER_ONLY_EXTRAS
    requested_extras = worker_extras if extras is None else set(extras.replace(",", " ").split())
    if requested_extras - valid_extras:
        sys.exit(f"Error: LEAFFOLD_EXTRAS may list {', '.join(sorted(worker_extras))}, not {extras!r}.")
    libraries = _resolve_dependencies(requested_extras)

    def write_archive(target: Path) -> None:
        print(f"Packing {len(libraries)} libraries for the workers, once ...", flush=True)
        with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
            launcher = tarfile.TarInfo("python")
            launcher.size = len(_LAUNCHER)
            launcher.mode = 0o755
            archive.addfile(launcher, BytesIO(_LAUNCHER.encode()))
            for library in libraries:
                for file in filter(_is_runtime_file, library.files or ()):
                    archive.add(file.locate(), f"packages/{file}")

    versions = [(library.name, library.version) for library in libraries]
    # Spark drops the launcher's permissions when it unpacks an uncompressed .tar.
    return _build_cached("environment", ".tar.gz", [_LAUNCHER, versions], write_archive)


def copy_config(file: Path) -> Path:
    """Return a copy whose name needs no quoting, and cannot collide with the user's `--files`."""
    suffix = ".json" if file.suffix.lower() == ".json" else ".yaml"
    return _build_cached("config", suffix, file.read_bytes(), lambda target: shutil.copyfile(file, target))


def get_build_directory() -> Path:
    return Path(os.environ.get("LEAFFOLD_BUILD") or ROOT / "build").absolute()


def get_spark_home(environment: Mapping[str, str]) -> str:
    return environment.get("SPARK_HOME") or str(find_package_directory("pyspark"))


def find_package_directory(package: str) -> Path:
    spec = find_spec(package)
    if not spec or not spec.origin:
        sys.exit(f"Error: {package} is not installed. Run make setup in {ROOT}.")
    return Path(spec.origin).parent


def _is_runtime_file(file: metadata.PackagePath) -> bool:
    """Return False for tests, and for files outside site-packages, such as console scripts."""
    return file.parts[0] != ".." and "tests" not in file.parts[:-1] and os.path.isfile(file.locate())


def _resolve_dependencies(extras: Iterable[str]) -> list[metadata.Distribution]:
    """Return the installed transitive dependencies of leaffold with `extras`."""
    dependencies: dict[str, metadata.Distribution] = {}
    visited = set()
    stack = [(metadata.distribution("leaffold"), extra) for extra in ("", *extras)]
    while stack:
        library, extra = stack.pop()
        if (library.name, extra) in visited:
            continue
        visited.add((library.name, extra))
        for requirement in map(Requirement, library.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            if dependency := _find_distribution(requirement.name):
                dependencies[dependency.name] = dependency
                stack += [(dependency, dependency_extra) for dependency_extra in ("", *requirement.extras)]
    # The cluster provides Spark, and leaffold is shipped as a separate zip.
    return [dependencies[name] for name in sorted(dependencies.keys() - {"leaffold", "py4j", "pyspark"})]


def _find_distribution(name: str) -> metadata.Distribution | None:
    """Return the installed distribution `name` or its CPU build, such as xgboost-cpu."""
    for candidate in (name, f"{name}-cpu"):
        for distribution in metadata.distributions(name=candidate):
            return distribution
    return None


def _build_cached(stem: str, suffix: str, cache_key: object, write_file: Callable[[Path], object]) -> Path:
    directory = get_build_directory() / "ship"
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:12]
    target = directory / f"{stem}-{digest}{suffix}"
    if not target.exists():
        directory.mkdir(parents=True, exist_ok=True)
        temporary_file = target.with_suffix(f".{os.getpid()}.partial")
        try:
            write_file(temporary_file)
            temporary_file.replace(target)
        finally:
            temporary_file.unlink(missing_ok=True)
    return target
