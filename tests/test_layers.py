"""The import rules of docs/architecture.md, for every module. Imports in functions and for types count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import leaffold

PACKAGE = Path(leaffold.__file__).parent
# A module may import from its own entry, and from those in the lines below it.
LAYERS = [
    {"__main__", "databricks", "warm_up"},
    {"cli", "ml"},
    {"api", "demo"},
    {"pipeline"},
    {"mlflow"},
    {"model"},
    {"spark"},
    {"io", "report"},
    {"core"},
    {"config"},
    {"errors", "log"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
IO_MODULES = {"pathlib", "shutil", "glob", "socket", "subprocess", "urllib", "huggingface_hub", "pyarrow.fs"}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


# The package's own __init__ has the version, and loads the API lazily.
TREES = {
    get_module_name(path): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def list_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Use absolute imports."
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in TREES or submodule in IO_MODULES else node.module


IMPORTS = {module: set(list_imports(tree)) for module, tree in TREES.items()}
INTERNAL_IMPORTS = {module: names & TREES.keys() for module, names in IMPORTS.items()}


def get_layer(module):
    return module.split(".")[1]


def find_importers(layers, packages):
    return [
        (module, name)
        for module, names in IMPORTS.items()
        for name in names
        if get_layer(module) in layers and any(f"{name}.".startswith(f"{package}.") for package in packages)
    ]


def test_every_module_has_a_layer():
    assert {get_layer(module) for module in TREES} == LEVELS.keys()


def test_imports_point_down():
    violations = [
        (module, name)
        for module, names in INTERNAL_IMPORTS.items()
        for name in names
        if get_layer(name) != get_layer(module) and LEVELS[get_layer(name)] <= LEVELS[get_layer(module)]
    ]
    assert violations == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(INTERNAL_IMPORTS).static_order())) == len(TREES)


def test_the_layers_below_spark_do_not_import_pyspark():
    assert find_importers({"spark"}, {"pyspark"})
    assert find_importers({name for name in LEVELS if LEVELS[name] > LEVELS["spark"]}, {"pyspark", "py4j"}) == []


def test_the_core_opens_no_path_or_address_of_the_user():
    assert set(find_importers({"core"}, IO_MODULES)) == {
        ("leaffold.core.trees.catboost_json", "pathlib"),  # CatBoost exports only to a file.
        ("leaffold.core.runtime.resources", "pathlib"),  # The cgroup's memory limit.
        ("leaffold.core.heads.neural.torch_distributed", "socket"),  # The workers' rendezvous.
    }


@pytest.mark.parametrize(
    ("statement", "forbidden"),
    [
        ("import leaffold.cli; leaffold.cli.build_parser()", {"numpy", "pydantic", "pyspark"}),
        ("from leaffold import load", {"pyspark", "torch", "xgboost", "lightgbm", "sklearn", "jinja2"}),
    ],
)
def test_an_entry_point_loads_no_library_that_it_does_not_need(statement, forbidden):
    output = subprocess.check_output([sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"], text=True)
    assert forbidden & set(output.split()) == set()
