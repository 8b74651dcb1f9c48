"""docs/api.md and docs/architecture.md against the code, and real metrics against their schema."""

import argparse
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict

import pytest
from core_fits import PRODUCT_ROLES, create_pipeline
from leaf_fits import needs_torch
from pydantic import ConfigDict, TypeAdapter

import leaffold
from leaffold.cli import build_parser
from leaffold.core.metrics_schema import FitMetrics
from leaffold.demo import products

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs" / "api.md").read_text()


def read_table(heading):
    """Return the cells of each row in the table whose first column has this heading."""
    body = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in body.splitlines()]


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def format_call(name, function):
    if isinstance(function, property):
        return name
    parameters = inspect.signature(function).parameters.values()
    untyped = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return f"{name}{inspect.Signature(untyped)}"


def list_nested_keys(annotation):
    if is_typeddict(annotation):
        hints = get_type_hints(annotation)
        return set(hints).union(*map(list_nested_keys, hints.values()))
    return set().union(*map(list_nested_keys, get_args(annotation)))


def list_public_calls():
    calls = {f"leaffold.{name}": getattr(leaffold, name) for name in leaffold.__all__ if name.islower()}
    return calls | {f"Model.{name}": member for name, member in vars(leaffold.Model).items() if name[0] != "_"}


def test_the_page_has_the_signature_of_every_public_call():
    documented = {row[0].strip("`") for row in read_table("Call")}
    assert documented == {format_call(name, function) for name, function in list_public_calls().items()}


@pytest.mark.parametrize(("name", "function"), list_public_calls().items())
def test_a_public_call_has_a_docstring_that_describes_each_parameter(name, function):
    assert function.__doc__
    parameters = [] if isinstance(function, property) else inspect.signature(function).parameters
    assert [name for name in parameters if name != "self" and f"{name}: " not in function.__doc__] == []


def test_the_page_has_every_command_and_option():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    expected = {
        name: {option for action in parser._actions for option in action.option_strings} - {"-h", "--help"}
        for name, parser in commands.choices.items()
    }
    assert {row[0].strip("`"): set(find_code_spans(row[2])) for row in read_table("Command")} == expected
    assert {row[0].strip("`") for row in read_table("Option")} == set().union(*expected.values())


def test_the_page_has_every_metrics_key():
    rows = read_table("Key")
    is_optional = {find_code_spans(key)[0]: key.endswith("*") for key, _ in rows}
    assert is_optional == {key: key in FitMetrics.__optional_keys__ for key in get_type_hints(FitMetrics)}
    assert list_nested_keys(FitMetrics) - set(find_code_spans(" ".join(map(" ".join, rows)))) == set()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head.kind": "linear"},
        {"head.leaves": "score", "booster.max_depth": [2, 3]},
        pytest.param({"head.kind": "blend"}, marks=needs_torch),
    ],
)
def test_the_metrics_of_a_fit_match_the_schema(settings):
    frame = products(600)
    frame.loc[300:, "description"] = frame.description[:300].to_numpy()
    small = {"leaves.blocks": [{"trees": 3}], "booster.n_estimators": 5}
    metrics = create_pipeline(frame, **PRODUCT_ROLES | small | settings).fit().model.metrics
    # Only a type around the TypedDict takes a config, which then applies to every nested one.
    adapter = TypeAdapter(list[FitMetrics], config=ConfigDict(extra="forbid", strict=True))
    assert adapter.validate_json(json.dumps([metrics]))[0].keys() == metrics.keys()


def test_the_examples_of_the_architecture_page_work():
    page = (TESTS.parent / "docs" / "architecture.md").read_text()
    generator, head, usage = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    registration = """
from leaffold.core.features.registry import FEATURE_GENERATORS
from leaffold.core.heads.registry import HEADS
FEATURE_GENERATORS.append(fit_signs)
HEADS["constant"] = ConstantLearner()
"""
    program = generator + head + registration + usage
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1.0 constant\n"
