"""Cross-fitting the text models, the joint model and the label bin classifier."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures, describe_scores
from leaffold.core.features.linear.blocks import FeatureBlock, fit_feature_blocks
from leaffold.core.features.linear.label_bins import LabelBinClassifier, allreduce_bin_means, bin_labels
from leaffold.core.features.linear.scores import LinearScores
from leaffold.core.linear.crossfit import CrossFitResult, LinearModel, cross_fit
from leaffold.core.linear.penalty import RegularizationConfig
from leaffold.core.metrics_schema import FeatureMetrics
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config
    from leaffold.config.text_model import TextModelConfig

# Values of `FeatureSpec.group`. JOINT is also the joint model's name.
JOINT = "joint"
JOINT_PARTS = "joint_parts"
LABEL_BANDS = "label_bands"
# With more classes, the joint model's parts would give the head too many columns.
_MAX_CLASSES_FOR_PARTS = 12
# For noise, the likelihood-ratio statistic is about chi-squared with one degree of freedom.
# The bound is high, since suspecting a useful text costs only a fit.
_MIN_SIGNAL_STATISTIC = 16
_SIGNAL_SAMPLE_ROWS = 100_000


@dataclass(eq=False)
class _FitJob:
    """One linear model to cross-fit: the blocks that it reads, and the shard with its labels."""

    blocks: list[FeatureBlock]
    shard: DataShard

    def get_input_indices(self, all_blocks: list[FeatureBlock]) -> list[int]:
        return [all_blocks.index(block) for block in self.blocks]


def fit_linear_scores(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    """Fit a model per text column, the joint model and, for a numeric label, the label bin classifier."""
    blocks = fit_feature_blocks(shard, schema, config)
    if not blocks:
        return None
    target = shard.target
    texts = schema.get_columns("text")

    word_blocks = [block for block in blocks if block.kind == "words"]
    text_jobs = {text: _FitJob([block], shard) for text, block in zip(texts, word_blocks, strict=True)}
    joint_job = _FitJob(blocks, shard) if config.text_model.joint else None
    score_jobs = [job for job in (*text_jobs.values(), joint_job) if job]
    bin_job = _plan_label_bins(shard, blocks) if joint_job and texts else None
    results = _run_jobs([job for job in (*score_jobs, bin_job) if job], len(blocks), config.text_model)
    if joint_job and shard.folds.has_validation:
        weak_texts = [text for text in texts if not _allreduce_has_signal(joint_job, results[joint_job], text)]
        results[joint_job] = _refit_without_texts(joint_job, results[joint_job], weak_texts, config.text_model)

    has_tabular = any(block.kind == "tabular" for block in blocks)
    generator = LinearScores(
        maps=[block.feature_map for block in blocks],
        inputs=[job.get_input_indices(blocks) for job in score_jobs],
        models=[results[job].model for job in score_jobs],
        has_joint_parts=bool(texts) and has_tabular and target.output_count <= _MAX_CLASSES_FOR_PARTS,
    )
    if bin_job:
        bin_means = allreduce_bin_means(shard, bin_job.shard)
        generator.label_bins = LabelBinClassifier(bin_job.get_input_indices(blocks), results[bin_job].model, bin_means)

    metrics = FeatureMetrics(text_models={text: results[job].metrics for text, job in text_jobs.items()})
    if joint_job:
        metrics["joint_model"] = results[joint_job].metrics
    values = generator.transform_blocks([block.matrix for block in blocks], shard.model_indices, target)
    return GeneratedFeatures(generator, _describe_features(generator, schema, target), values, metrics)


def _plan_label_bins(shard: DataShard, blocks: list[FeatureBlock]) -> _FitJob | None:
    if shard.target.task.is_classification:
        return None
    binned_shard = bin_labels(shard)
    if not binned_shard:
        return None
    return _FitJob([block for block in blocks if block.kind != "characters"], binned_shard)


def _run_jobs(jobs: list[_FitJob], total_block_count: int, config: "TextModelConfig") -> dict[_FitJob, CrossFitResult]:
    """Cross-fit in parallel threads. `jobs` is in ascending order of size, and the largest start first."""

    def run_job(job: _FitJob) -> CrossFitResult:
        reads_all_blocks = len(job.blocks) == total_block_count
        regularization = _configure_regularization(job.blocks, config, tune_groups=reads_all_blocks)
        return cross_fit([block.matrix for block in job.blocks], job.shard, regularization)

    largest_first = jobs[::-1]
    results = jobs[0].shard.communicator.map_in_threads(run_job, largest_first)
    return dict(zip(largest_first, results, strict=True))


def _get_loss(result: CrossFitResult) -> float:
    return min(trial["loss"] for trial in result.metrics["validation"])


def _allreduce_has_signal(job: _FitJob, result: CrossFitResult, text: str) -> bool:
    """Return whether the out-of-fold loss rises significantly when the contribution of `text` is set to its mean."""
    shard = job.shard
    mask = (shard.model_indices >= 0) & ~shard.in_holdout
    mask = shard.allreduce_sample_mask(mask, _SIGNAL_SAMPLE_ROWS)
    block_indices = [index for index, block in enumerate(job.blocks) if block.text_column == text]
    contributions = result.model.compute_block_margins(
        [block.matrix for block in job.blocks], np.where(mask, shard.model_indices, -1), block_indices
    )
    ablated_margins = result.margins - contributions + shard.allreduce_mean(contributions, mask)
    loss, ablated_loss = (
        shard.allreduce_mean(shard.target.task.compute_losses(margins, shard.y), mask)
        for margins in (result.margins, ablated_margins)
    )
    gain = (ablated_loss - loss) * shard.allreduce_count(mask)
    dispersion = 0.5 if shard.target.task.is_classification else loss
    return shard.communicator.allreduce_any(gain >= _MIN_SIGNAL_STATISTIC * dispersion)


def _refit_without_texts(
    job: _FitJob, result: CrossFitResult, texts: list[str], config: "TextModelConfig"
) -> CrossFitResult:
    """Return the better of `result` and a fit without `texts`, in which their weights are zero.

    A text of noise misleads the search for the C that all texts share, even once its own multiplier has fallen.
    """
    blocks = [block for block in job.blocks if block.text_column not in texts]
    if not texts or not blocks:
        return result
    regularization = _configure_regularization(blocks, config, tune_groups=True)
    refit = cross_fit([block.matrix for block in blocks], job.shard, regularization)
    refit.metrics["passes"] = result.metrics["passes"] = refit.metrics["passes"] + result.metrics["passes"]
    if job.shard.communicator.allreduce_any(_get_loss(refit) >= _get_loss(result)):
        return result
    weights = [
        refit.model.weights[blocks.index(block)] if block in blocks else np.zeros_like(original)
        for block, original in zip(job.blocks, result.model.weights, strict=True)
    ]
    refit.metrics["excluded_texts"] = texts
    return CrossFitResult(LinearModel(weights, refit.model.intercepts), refit.margins, refit.metrics)


def _configure_regularization(
    blocks: list[FeatureBlock], config: "TextModelConfig", *, tune_groups: bool
) -> RegularizationConfig:
    """With `tune_groups`, the character blocks and the vector blocks each get a separately tuned multiplier of C."""
    penalty_groups: dict[str, list[int]] = {}
    for index, block in enumerate(blocks):
        if tune_groups and block.kind in ("characters", "vectors"):
            penalty_groups.setdefault(block.kind, []).append(index)
    has_text = any(block.is_text for block in blocks)
    return RegularizationConfig(
        c_candidates=config.C,
        nb_weighting=[config.focus and block.is_text for block in blocks],
        penalty_groups=penalty_groups,
        sqrt_scaled_blocks=[index for index, block in enumerate(blocks) if has_text and not block.is_text],
        segments={index: block.segments for index, block in enumerate(blocks) if block.segments is not None},
    )


def _describe_features(generator: LinearScores, schema: Schema, target: Target) -> list[FeatureSpec]:
    """Return the columns of `generator.transform`, in order."""
    texts = schema.get_columns("text")
    sources = list(schema.roles)
    has_joint = generator.joint_model is not None
    features = []
    for text in texts:
        features += describe_scores(text, [text], target, from_text=True, in_joint=has_joint)
    if has_joint:
        features += describe_scores(JOINT, sources, target, from_text=bool(texts), in_joint=True, group=JOINT)
    if generator.has_joint_parts:
        features += [
            FeatureSpec(name=name, sources=sources, family=family, group=JOINT_PARTS, from_text=True)
            for family in (f"{JOINT}_text", f"{JOINT}_tabular")
            for name in target.get_score_names(family)
        ]
    if generator.label_bins:
        features += [
            FeatureSpec(name=name, sources=sources, group=LABEL_BANDS, from_text=True)
            for name in generator.label_bins.column_names
        ]
    return features
