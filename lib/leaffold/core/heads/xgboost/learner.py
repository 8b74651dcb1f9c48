"""The `xgboost` entry of the head registry."""

from typing import TYPE_CHECKING

from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import HeadFeatures, HeadFitResult, HeadLearner
from leaffold.core.heads.xgboost.fitting import fit_xgboost_head
from leaffold.core.heads.xgboost.leaf_features import fit_leaf_feature_head
from leaffold.core.heads.xgboost.params import validate_params
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config


class XGBoostLearner(HeadLearner):
    def fit(
        self, shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
    ) -> HeadFitResult:
        if self.uses_leaves(config) and features.leaves and features.leaves.blocks:
            return fit_leaf_feature_head(shard, features, config, reference_fit)
        return fit_xgboost_head(shard, features, config, reference_fit)

    def validate(self, config: "Config", target: Target) -> None:
        # Importing XGBoost takes a second, and is unnecessary if the config's fields cover every parameter.
        if config.booster.model_extra:
            for params in config.booster.expand_grid():
                validate_params({"objective": target.task.xgboost_objective} | params, target)

    def uses_leaves(self, config: "Config") -> bool:
        return config.head.leaves != "none"
