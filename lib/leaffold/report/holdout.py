"""The plots of the holdout sample. All of them are weighted by the rows' weights.

scikit-learn is imported on use, since it is slow to import and the notebook summary does not need it.
"""

import math
from dataclasses import dataclass

import numpy as np

from leaffold.core.inspection.report_samples import HoldoutSample
from leaffold.core.tasks.target import Target
from leaffold.report.charts import (
    Figure,
    Trace,
    build_figure,
    build_histogram_trace,
    build_line_trace,
    build_reference_trace,
    build_scatter_trace,
)

_UNIT_AXIS = {"range": [-0.02, 1.02]}
_MAX_CLASSES = 15
_MAX_CURVE_POINTS = 250
_MAX_SCATTER_POINTS = 1500
_CALIBRATION_BIN_COUNT = 10
_HISTOGRAM_BIN_COUNT = 40


@dataclass
class RankingPlots:
    roc: Figure
    precision_recall: Figure
    average_precision: float
    positive_rate: float


@dataclass
class ConfusionMatrix:
    """`counts` is [actual, predicted]. With `has_other_classes`, its last index merges all classes not in `labels`.

    `recalls` and `precisions` have an entry per index: None for the merged classes, and where the total is zero.
    """

    labels: list[object]
    has_other_classes: bool
    counts: list[list[float]]
    recalls: list[float | None]
    precisions: list[float | None]
    row_count: int


@dataclass
class ClassificationPlots:
    """`ranking` is None unless the task is binary and both classes occur."""

    ranking: RankingPlots | None
    calibration: Figure
    confusion: ConfusionMatrix


@dataclass
class RegressionPlots:
    actual_against_predicted: Figure
    residuals: Figure
    residual_histogram: Figure
    point_count: int


def build_holdout_plots(target: Target, sample: HoldoutSample | None) -> ClassificationPlots | RegressionPlots | None:
    if sample is None or not len(sample.y):
        return None
    if not target.task.is_classification:
        return _build_regression_plots(sample)
    if target.has_output_per_class:
        ranking = None
        calibration = _build_calibration_figure(sample, outcomes=sample.y == sample.prediction)
    else:
        ranking = _build_ranking_plots(sample)
        calibration = _build_calibration_figure(sample, outcomes=sample.y)
    return ClassificationPlots(ranking, calibration, _build_confusion_matrix(target, sample))


def compute_ranking_curves(
    y: np.ndarray, score: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false positive rate, the recall and the precision at each distinct `score`, in descending order."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    false_positive_rate, recall, _ = roc_curve(y, score, sample_weight=weight, drop_intermediate=False)
    precision, _, _ = precision_recall_curve(y, score, sample_weight=weight)
    # Each curve has one extra point that no threshold gives, and the second is in ascending order.
    return false_positive_rate[1:], recall[1:], precision[-2::-1]


def _build_ranking_plots(sample: HoldoutSample) -> RankingPlots | None:
    from sklearn.metrics import average_precision_score

    if sample.y.min() == sample.y.max():
        return None
    false_positive_rate, recall, precision = compute_ranking_curves(sample.y, sample.probability, sample.weight)
    # Sampling evenly along the curve's length keeps its corners when a class is rare.
    distances = np.linspace(0, 2, _MAX_CURVE_POINTS)
    indices = np.unique((false_positive_rate + recall).searchsorted(distances).clip(max=len(recall) - 1))
    positive_rate = precision[-1]
    roc_traces = [
        build_line_trace(np.r_[0, false_positive_rate[indices]], np.r_[0, recall[indices]]),
        build_reference_trace([0, 1], [0, 1]),
    ]
    precision_traces = [
        build_line_trace(recall[indices], precision[indices]),
        build_reference_trace([0, 1], [positive_rate, positive_rate]),
    ]
    return RankingPlots(
        roc=_build_unit_figure("False positive rate", "Recall", roc_traces),
        precision_recall=_build_unit_figure("Recall", "Precision", precision_traces),
        average_precision=average_precision_score(sample.y, sample.probability, sample_weight=sample.weight),
        positive_rate=positive_rate,
    )


def _build_calibration_figure(sample: HoldoutSample, outcomes: np.ndarray) -> Figure:
    """`outcomes` is 1 where the event that `sample.probability` predicts occurred.

    `sklearn.calibration.calibration_curve` takes no weights.
    """
    edges = np.quantile(sample.probability, np.arange(1, _CALIBRATION_BIN_COUNT) / _CALIBRATION_BIN_COUNT)
    bins = np.unique(edges.searchsorted(sample.probability), return_inverse=True)[1]
    bin_weights = np.bincount(bins, sample.weight)
    predicted = np.bincount(bins, sample.weight * sample.probability) / bin_weights
    observed = np.bincount(bins, sample.weight * outcomes) / bin_weights
    traces = [build_line_trace(predicted, observed, mode="lines+markers"), build_reference_trace([0, 1], [0, 1])]
    return _build_unit_figure("Predicted probability", "Share observed", traces)


def _build_unit_figure(x_title: str, y_title: str, traces: list[Trace]) -> Figure:
    return build_figure(x_title, y_title, traces, x_axis=_UNIT_AXIS, y_axis=_UNIT_AXIS)


def _build_confusion_matrix(target: Target, sample: HoldoutSample) -> ConfusionMatrix:
    from sklearn.metrics import confusion_matrix

    class_count = len(target.classes)
    y = sample.y.astype(np.intp)
    top_codes = np.sort(np.argsort(-np.bincount(y, minlength=class_count), kind="stable")[:_MAX_CLASSES])
    other_index = len(top_codes)
    index_by_code = np.full(class_count, other_index)
    index_by_code[top_codes] = np.arange(len(top_codes))
    counts = confusion_matrix(
        index_by_code[y], index_by_code[sample.prediction], labels=np.unique(index_by_code), sample_weight=sample.weight
    )

    def divide_diagonal(totals: np.ndarray) -> list[float | None]:
        return [
            counts[index, index] / total if total and index != other_index else None
            for index, total in enumerate(totals)
        ]

    return ConfusionMatrix(
        labels=[target.classes[code] for code in top_codes],
        has_other_classes=class_count > len(top_codes),
        counts=counts.tolist(),
        recalls=divide_diagonal(counts.sum(axis=1)),
        precisions=divide_diagonal(counts.sum(axis=0)),
        row_count=len(y),
    )


def _build_regression_plots(sample: HoldoutSample) -> RegressionPlots:
    residuals = sample.y - sample.prediction
    stride = math.ceil(len(residuals) / _MAX_SCATTER_POINTS)
    bounds = [sample.prediction.min(), sample.prediction.max()]

    def build_scatter_figure(y_title: str, y: np.ndarray, reference_y: list[float]) -> Figure:
        points = build_scatter_trace(sample.prediction[::stride], y[::stride], size=4, opacity=0.4)
        return build_figure("Predicted", y_title, [points, build_reference_trace(bounds, reference_y)])

    return RegressionPlots(
        actual_against_predicted=build_scatter_figure("Actual", sample.y, bounds),
        residuals=build_scatter_figure("Actual − predicted", residuals, [0, 0]),
        residual_histogram=_build_residual_histogram(residuals, sample.weight),
        point_count=len(residuals[::stride]),
    )


def _build_residual_histogram(residuals: np.ndarray, weight: np.ndarray) -> Figure:
    low, high = np.quantile(residuals, [0.005, 0.995])
    # Constant residuals still need bins of nonzero width.
    width = max(high - low, 1e-6 * abs(high), 1e-9)
    counts, edges = np.histogram(residuals.clip(low, high), _HISTOGRAM_BIN_COUNT, (low, low + width), weights=weight)
    return build_figure("Actual − predicted", "Rows", [build_histogram_trace(edges, counts)])
