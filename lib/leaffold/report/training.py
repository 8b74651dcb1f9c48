"""Validation losses: by boosting round for each parameter combination, by epoch, and by C for the linear models."""

from dataclasses import dataclass

import numpy as np

from leaffold.core.metrics_schema import BoosterSearch, BoosterTrial, FitMetrics, NetworkMetrics, RegularizationTrial
from leaffold.report.charts import Bar, Figure, build_bars, build_figure, build_line_trace, build_scatter_trace

_MAX_LINES = 8
_MAX_TRIALS = 20
_C_AXIS = {"type": "log", "tickvals": [step * 10.0**power for power in range(-4, 4) for step in (1, 3)]}


@dataclass
class TrialSummary:
    params_text: str
    round_count: int
    metric_value: float


@dataclass
class BoosterPlot:
    """`metric_title` is "Loss" or "Score". `trials` has the best first."""

    metric_title: str
    figure: Figure
    fold_count: int
    trials: list[TrialSummary]
    untried_count: int


@dataclass
class TrainingPlots:
    booster: BoosterPlot | None
    figure_by_network: dict[str, Figure]
    blend_weights: list[Bar]
    regularization: Figure | None


def build_training_plots(metrics: FitMetrics) -> TrainingPlots:
    search = metrics.get("cross_validation")
    networks = {"leafnet": metrics.get("leafnet"), "boosted_leafnet": metrics.get("boosted_leafnet")}
    network_figures = {kind: _build_network_figure(network) for kind, network in networks.items() if network}
    blend_weights = metrics["blend"]["weights"] if "blend" in metrics else {}
    return TrainingPlots(
        booster=_build_booster_plot(search) if search and search.get("trials") else None,
        figure_by_network={kind: figure for kind, figure in network_figures.items() if figure},
        blend_weights=build_bars(blend_weights.items(), "{:.0%}"),
        regularization=_build_regularization_figure(metrics),
    )


def _build_booster_plot(search: BoosterSearch) -> BoosterPlot:
    higher_is_better = search.get("higher_is_better", False)
    metric_title = "Score" if higher_is_better else "Loss"
    trials = sorted(search["trials"], key=lambda trial: trial["loss"], reverse=higher_is_better)
    plotted_trials = trials[:_MAX_LINES]
    traces = [
        build_line_trace(np.arange(len(trial["curve"])) + 1, trial["curve"], _format_params(trial) or None)
        for trial in plotted_trials
    ]
    best_rounds = [trial["trees"] for trial in plotted_trials]
    best_values = [trial["loss"] for trial in plotted_trials]
    traces.append(build_scatter_trace(best_rounds, best_values, color="#1f2933", size=7))
    return BoosterPlot(
        metric_title=metric_title,
        figure=build_figure("Boosting rounds", f"Validation {metric_title.lower()}", traces),
        fold_count=search["folds"],
        trials=[TrialSummary(_format_params(trial), trial["trees"], trial["loss"]) for trial in trials[:_MAX_TRIALS]],
        untried_count=search.get("untried", 0),
    )


def _format_params(trial: BoosterTrial) -> str:
    return ", ".join(f"{name} {value}" for name, value in trial["params"].items())


def _build_network_figure(network: NetworkMetrics) -> Figure | None:
    """Return a line per fold, with its training phases concatenated."""
    fold_losses = [[loss for curve in fold["curves"] for loss in curve] for fold in network["validation"][:_MAX_LINES]]
    if not any(fold_losses):
        return None
    traces = [
        build_line_trace(np.arange(len(losses)), losses, f"fold {fold_number}")
        for fold_number, losses in enumerate(fold_losses, 1)
    ]
    return build_figure("Checks during training", "Validation loss", traces)


def _build_regularization_figure(metrics: FitMetrics) -> Figure | None:
    # Two lines are reserved for the joint model and the linear head.
    text_models = list(metrics.get("text_models", {}).items())[: _MAX_LINES - 2]
    searches = [(column, model.get("validation", [])) for column, model in text_models]
    if "joint_model" in metrics:
        searches.append(("joint model", metrics["joint_model"].get("validation", [])))
    if "linear" in metrics:
        searches.append(("linear head", metrics["linear"].get("validation", [])))
    traces = []
    for name, trials in searches:
        loss_by_c = _get_min_loss_by_c(trials)
        if len(loss_by_c) > 1:
            traces.append(build_line_trace(list(loss_by_c), list(loss_by_c.values()), name, mode="lines+markers"))
    if not traces:
        return None
    return build_figure("C (higher is less regularised)", "Out-of-fold loss", traces, x_axis=_C_AXIS)


def _get_min_loss_by_c(trials: list[RegularizationTrial]) -> dict[float, float]:
    """Return the lowest loss at each C over all other settings, in ascending order of C."""
    return {trial["C"]: trial["loss"] for trial in sorted(trials, key=lambda trial: (trial["C"], -trial["loss"]))}
