"""Fits without Spark, through `InMemoryPipeline`. Every column's role must be given."""

from pandas.api.types import is_float_dtype

from leaffold.config import make_config
from leaffold.core.data.frames import to_arrow
from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import HeadFeatures
from leaffold.core.stages.splitting import create_shard
from leaffold.model import Model
from leaffold.pipeline.in_memory import InMemoryPipeline
from leaffold.report import render_page

PRODUCT_ROLES = {
    "label": "clicked",
    "id": "product_id",
    "text": ["description"],
    "numeric": ["price", "rating"],
    "categorical": ["category"],
}
NO_LEAVES = {"leaves.blocks": []}


def create_pipeline(frame, roles=None, **settings):
    config = make_config(None, settings)
    if config.task is None and not is_float_dtype(frame[config.label]):
        task = "binary" if frame[config.label].nunique() == 2 else "multiclass"
        config = config.model_copy(update={"task": task})
    return InMemoryPipeline(to_arrow(frame), config, roles)


def make_shard(frame, **settings):
    """Return the rows with their folds, and the config."""
    pipeline = create_pipeline(frame, **settings)
    summary = pipeline.summary
    shard = create_shard(pipeline.table, summary.roles, summary.target, pipeline.config, pipeline.communicator)
    return shard, pipeline.config


def fit_features(frame, **settings):
    """Return the rows with their out-of-fold features, the featurizer, the config, and the first stage's metrics."""
    pipeline = create_pipeline(frame, **settings)
    table, text = pipeline.run_text_stage()
    return _to_shard(table, text, pipeline), text.featurizer, pipeline.config, text.metrics


def fit_to_head_inputs(frame, **settings):
    """Return the rows, the featurizer, the config, and the features that a head gets."""
    pipeline = create_pipeline(frame, **settings)
    table, text = pipeline.run_text_stage()
    featurizer = text.featurizer
    features = HeadFeatures(featurizer.encoder, featurizer.features, pipeline.run_leaf_stage(table, text))
    return _to_shard(table, text, pipeline), featurizer, pipeline.config, features


def fit_core(frame, **settings):
    """Return a model, which has leaf blocks only if `settings` lists them."""
    return Model(create_pipeline(frame, **NO_LEAVES | settings).fit().model)


def fit_and_report(frame, **settings):
    """Return a model and its report.html."""
    result = create_pipeline(frame, **settings).fit()
    return Model(result.model), render_page(result.model, result.samples, {"read": 1.0})


def _to_shard(table, text, pipeline):
    return DataShard.from_feature_table(table, text.featurizer.folds, text.featurizer.target, pipeline.communicator)
