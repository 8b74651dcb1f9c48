"""Checks of the heads, and of the model as a whole."""

import numpy as np

from leaffold.core.fitted_model import FittedModel
from leaffold.core.heads.linear import LinearHead
from leaffold.core.heads.neural.network import Network, NetworkHead
from leaffold.core.heads.preprocessor import HeadPreprocessor
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.heads.xgboost.leaf_features import LeafFeatureHead
from leaffold.core.linear.simd import LANES
from leaffold.core.model_validation.base import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_array,
    check_indices,
    check_keys,
    check_length,
    check_linear_shape,
    iterate_parts,
    register_check,
    require,
)
from leaffold.core.model_validation.trees import check_split_features
from leaffold.core.tasks.target import Target


@register_check(XGBoostHead)
def _check_xgboost_head(head: XGBoostHead) -> None:
    if head.encoder.columns:  # Otherwise the trees read one constant column.
        check_split_features(head.forest, head.encoder)
    check_length("forest.base_score", head.forest.base_score, head.target.output_count)


@register_check(LeafFeatureHead)
def _check_leaf_feature_head(head: LeafFeatureHead) -> None:
    expected = (
        head.linear_head.preprocessor.target.output_count if head.linear_head else len(head.leaves.leaf_offsets) - 1
    )
    check_length("added", head.leaf_columns, expected)


@register_check(HeadPreprocessor)
def _check_preprocessor(preprocessor: HeadPreprocessor) -> None:
    check_indices("probabilities", preprocessor.probabilities, len(preprocessor.numbers))
    check_length("knots", preprocessor.knots, len(preprocessor.numbers))
    check_length("levels", preprocessor.levels, len(preprocessor.numbers))
    for knots, levels in zip(preprocessor.knots, preprocessor.levels, strict=True):
        check_array("knots", knots, FLOAT_DTYPES, None)
        require(len(knots), "knots has an empty array")
        check_array("levels", levels, FLOAT_DTYPES, len(knots))
    check_array("shares", preprocessor.mixture_weights, FLOAT_DTYPES, len(preprocessor.score_groups) + 1)
    check_array("prior", preprocessor.prior, FLOAT_DTYPES, preprocessor.target.output_count)


@register_check(LinearHead)
def _check_linear_head(head: LinearHead) -> None:
    preprocessor = head.preprocessor
    widths = [len(preprocessor.numbers), len(preprocessor.one_hot.knots), int(preprocessor.leaves.leaf_offsets[-1])]
    check_linear_shape(head.model, widths, 1, preprocessor.target.output_count)


@register_check(NetworkHead)
def _check_network_head(head: NetworkHead) -> None:
    require(head.members, "members is empty")
    for member in head.members:
        for network in member:
            _check_network(network, head.preprocessor)


def _check_network(network: Network, preprocessor: HeadPreprocessor) -> None:
    def check_weights(name: str, *shape: int | None) -> int:
        """Return the length of the last axis."""
        check_array(f"weights[{name!r}]", network.weights[name], [np.float32], *shape)
        return network.weights[name].shape[-1]

    leaf_counts = np.diff(preprocessor.leaves.leaf_offsets)
    check_array("trees", network.trees, INDEX_DTYPES, None)
    check_indices("trees", network.trees, len(leaf_counts))
    offsets = np.append(0, np.cumsum(leaf_counts[network.trees]))
    check_array("firsts", network.leaf_offsets, [np.int64], len(network.trees))
    require((network.leaf_offsets == offsets[:-1]).all(), "firsts does not match the leaf counts of trees")
    embedding_width = check_weights("leaves", int(offsets[-1]), None)
    width = check_weights("one_hot", len(preprocessor.one_hot.knots), None)
    for name in ("leaves", "one_hot"):
        table = network.weights[name]
        is_packed = table.flags.c_contiguous and table.shape[1] % LANES == 0
        require(is_packed, f"weights[{name!r}] is not in C order with a multiple of {LANES} columns")
    check_weights("dense", len(preprocessor.numbers), width)
    check_weights("from_leaves", embedding_width, width)
    check_weights("bias", width)
    for layer in range(sum(name.startswith("layer") for name in network.weights)):
        width = check_weights(f"layer{layer}", width, None)
        check_weights(f"bias{layer}", width)
    check_weights("output", width, preprocessor.target.output_count)
    check_weights("skip", len(preprocessor.numbers), preprocessor.target.output_count)
    check_weights("intercept", preprocessor.target.output_count)


@register_check(FittedModel)
def _check_model(model: FittedModel) -> None:
    if effects := model.entity_effects:
        check_keys("entity_effects.keys", effects.keys)
        check_array(
            "entity_effects.offsets", effects.offsets, FLOAT_DTYPES, len(effects.keys), model.target.output_count
        )
    for part in iterate_parts(model.head):
        if isinstance(part, Target):
            require(
                part.output_count == model.target.output_count,
                "the head and the featurizer differ in their class counts",
            )
