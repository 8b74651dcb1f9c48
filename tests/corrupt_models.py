"""Corrupts the released models at random, loads them and scores with them: SEED COUNT NAME...

Prints each corruption before it is tried, so that the last line before a crash names it, and finally the counts.
"""

import faulthandler
import io
import json
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from leaffold import LeaffoldError
from leaffold.core import serialization
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.model_validation import validate_model
from leaffold.model import Model

FIXTURES = Path(__file__).parent / "fixtures/format-1"
TIMEOUT_SECONDS = 300
INTEGERS = [-(2**31), -2, -1, 0, 1, 2, 3, 7, 63, 64, 1000, 2**15, 2**20, 2**31 - 1, 2**40, 2**63]
DTYPES = ["bool", "int8", "uint8", "int32", ">i4", "int64", "uint64", "float16", "float32", "float64", "U3"]


def find_targets(node, field=""):
    """(field name, container, key) for each array and integer below `node`, except for the metrics and classes."""
    if isinstance(node, dict) and "kind" in node:
        children = [(f"{node['kind']}.{key}", node["fields"], key) for key in node["fields"]]
    elif isinstance(node, dict):
        children = [(field, node["items"], key) for key in node.get("items", ())]
    else:
        children = [(field, node, index) for index in range(len(node))]
    for name, container, key in children:
        value = container[key]
        if name.endswith((".metrics", ".classes")):
            continue
        if type(value) is int or (isinstance(value, dict) and "array" in value):
            yield name, container, key
        elif isinstance(value, dict | list):
            yield from find_targets(value, name)


def corrupt_array(array, rng):
    axis = rng.integers(array.ndim)
    operation = rng.choice(["dtype", "truncate", "extend", "reshape", "shuffle", "fill", "element", "element", "shift"])
    if operation == "dtype":
        return array.astype(rng.choice(DTYPES))
    if operation == "truncate":
        return array.take(np.arange(rng.integers(max(1, array.shape[axis]))), axis)
    if operation == "extend":
        return np.concatenate([array, array], axis)
    if operation == "reshape":
        return [array[None], array.T, array.ravel(), np.asfortranarray(array), array.sum()][rng.integers(5)]
    if operation == "shuffle":
        return rng.permutation(array, axis)
    value = np.array(INTEGERS[rng.integers(len(INTEGERS))]).astype(array.dtype)
    if array.dtype.kind == "f":
        value = rng.choice([np.nan, np.inf, -np.inf, value])
    if operation == "fill" or not array.size:
        return np.full_like(array, value)
    index = rng.integers(array.size)
    array.flat[index] = value if operation == "element" else np.array(array.flat[index] + 1).astype(array.dtype)
    return array


def corrupt_files(files, rng):
    structure = json.loads(files[serialization.STRUCTURE_FILE])
    targets_by_field = defaultdict(list)
    for name, container, key in find_targets(structure):
        targets_by_field[name].append((container, key))
    name = rng.choice(sorted(targets_by_field))
    container, key = targets_by_field[name][rng.integers(len(targets_by_field[name]))]
    buffer = io.BytesIO()
    if isinstance(container[key], int):
        candidates = [*INTEGERS, container[key] + 1, container[key] - 1, 0.5, None]
        container[key] = candidates[rng.integers(len(candidates))]
        print(name, container[key], flush=True)
    else:
        array = corrupt_array(np.load(io.BytesIO(files[container[key]["array"]])), rng)
        np.save(buffer, array)
        container[key] = {"array": "corrupted.npy"}
        print(name, array.dtype, array.shape, flush=True)
    return files | {serialization.STRUCTURE_FILE: json.dumps(structure).encode(), "corrupted.npy": buffer.getvalue()}


def score_model(files, rows):
    fitted = serialization.deserialize(files)
    validate_model(fitted)
    model = Model(fitted)
    model.transform(rows)
    if isinstance(fitted.head, XGBoostHead):
        model.explain(rows)
    else:
        model.predict(rows)
    for block in fitted.leaves.blocks:
        for leaf in range(block.leaf_counts[-1]):
            model.rule(block.name, len(block.leaf_counts) - 1, leaf)


def main(seed, corruption_count, *names):
    warnings.simplefilter("ignore")
    counts = Counter()
    for name in names:
        directory = FIXTURES / name / "model"
        files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        rows_file = FIXTURES / name / "rows.parquet"
        rows = pd.read_parquet(rows_file if rows_file.exists() else FIXTURES / "rows.parquet").head(20)
        score_model(files, rows)
        rng = np.random.default_rng([int(seed), *name.encode()])
        for _ in range(int(corruption_count)):
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            print(name, end=" ")
            try:
                score_model(corrupt_files(files, rng), rows)
                counts["scored"] += 1
            except LeaffoldError:
                counts["refused"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
