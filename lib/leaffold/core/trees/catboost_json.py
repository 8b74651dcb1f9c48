"""Converting CatBoost's JSON export to a forest. Symmetric trees keep CatBoost's leaf ids."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from leaffold.core.trees.forest import Forest

if TYPE_CHECKING:
    import catboost

# A symmetric tree is expanded node by node, which takes about 100 bytes per leaf.
_MAX_TOTAL_LEAVES = 2_000_000

type JsonObject = dict[str, Any]


class Split(NamedTuple):
    feature: int
    threshold: float = 0.0
    missing_goes_right: bool = False
    # The category codes that go right; None for a numeric split.
    split_categories: Sequence[int] | None = None


PLACEHOLDER_SPLIT = Split(feature=0)

# Takes a non-numeric split of the export, the index of its tree, and the leaf ids of its right subtree.
type ConvertSplit = Callable[[JsonObject, int, range], Split]


def export_json(model: "catboost.CatBoost", pool: "catboost.Pool | None" = None) -> JsonObject:
    """With `pool`, the export maps its category values to their hashes. CatBoost exports JSON only to a path."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(str(path), format="json", pool=pool)
        document = json.loads(path.read_bytes())
    leaf_count = sum(2 ** len(tree["splits"] or []) for tree in document.get("oblivious_trees", []))
    if leaf_count > _MAX_TOTAL_LEAVES:
        raise ValueError(f"its trees have {leaf_count:,} leaves in all, and the limit is {_MAX_TOTAL_LEAVES:,}")
    return document


def build_forest(document: JsonObject, convert_categorical_split: ConvertSplit | None = None) -> Forest:
    """Without `convert_categorical_split`, each non-numeric split becomes `PLACEHOLDER_SPLIT`."""
    numeric_features = document["features_info"].get("float_features") or []
    scale, bias = document["scale_and_bias"]
    trees = document.get("trees") or [_expand_symmetric_tree(tree) for tree in document["oblivious_trees"]]
    zero_value = np.zeros(np.size(bias)).tolist()
    splits: list[Split] = []
    children: list[list[int]] = []
    values: list[list[float]] = []

    def append_subtree(node: JsonObject, tree: int, root: int, first_leaf: int) -> int:
        """Append the nodes in preorder, and return the id of the leaf after the subtree's last."""
        index = len(splits)
        children.append([-1, -1])
        splits.append(PLACEHOLDER_SPLIT)
        if "split" not in node:
            values.append(node["value"] if isinstance(node["value"], list) else [node["value"]])
            return first_leaf + 1
        values.append(zero_value)
        first_right_leaf = append_subtree(node["left"], tree, root, first_leaf)
        children[index] = [index + 1 - root, len(splits) - root]
        end_leaf = append_subtree(node["right"], tree, root, first_right_leaf)
        split = node["split"]
        if split["split_type"] == "FloatFeature":
            feature = numeric_features[split["float_feature_index"]]
            splits[index] = Split(
                feature["flat_feature_index"],
                threshold=float(np.float32(split["border"])),
                missing_goes_right=feature["nan_value_treatment"] == "AsTrue",
            )
        elif convert_categorical_split:
            splits[index] = convert_categorical_split(split, tree, range(first_right_leaf, end_leaf))
        return end_leaf

    tree_sizes = []
    for tree, root_node in enumerate(trees):
        leaf_count = append_subtree(root_node, tree, root=len(splits), first_leaf=0)
        tree_sizes.append(2 * leaf_count - 1)
    features, thresholds, missing_goes_right, category_sets = zip(*splits, strict=True)
    return Forest.from_trees(
        tree_sizes=np.array(tree_sizes),
        children=np.array(children),
        feature=np.array(features),
        threshold=np.array(thresholds),
        missing_goes_right=np.array(missing_goes_right),
        values=np.array(values) * scale,
        base_score=np.atleast_1d(bias),
        is_categorical=np.array([codes is not None for codes in category_sets]),
        category_counts=np.array([len(codes or ()) for codes in category_sets]),
        split_categories=np.array([code for codes in category_sets for code in codes or ()]),
    )


def _expand_symmetric_tree(tree: JsonObject) -> JsonObject:
    """Return the root of the same tree as nested nodes. Split d gives bit d of the leaf id, so the last is the root."""
    splits = tree["splits"] or []
    leaf_values = np.reshape(tree["leaf_values"], (2 ** len(splits), -1))
    level = [{"value": value} for value in leaf_values.tolist()]
    for split in splits:
        siblings = zip(level[::2], level[1::2], strict=True)
        level = [{"split": split, "left": left, "right": right} for left, right in siblings]
    return level[0]
