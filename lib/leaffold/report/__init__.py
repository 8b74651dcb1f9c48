"""report.html, and the summary that a model displays in a notebook. docs/report.md describes both.

Each module builds the typed data of some sections, and the template of the same name in templates/ holds their markup.
"""

from leaffold.core.fitted_model import FittedModel
from leaffold.core.inspection.report_samples import ReportSamples
from leaffold.report import curves, holdout, model_summary, overview, training, worst_predictions
from leaffold.report.rendering import render_template


def render_page(model: FittedModel, samples: ReportSamples, seconds: dict[str, float]) -> str:
    """Return a self-contained HTML document. `seconds` has the duration of each stage of the fit."""
    metrics = model.metrics
    return render_template(
        "page.html.jinja",
        **_build_summary_context(model),
        holdout_plots=holdout.build_holdout_plots(model.target, samples.holdout),
        entity_comparison=overview.compare_seen_entities(metrics),
        ablations=overview.build_ablations(metrics),
        choices=overview.build_choices(metrics),
        feature_curves=curves.build_feature_curves(model),
        word_charts=model_summary.build_word_charts(model.target, samples.text),
        word_tables=model_summary.build_word_tables(model.target, samples.text),
        rules=model_summary.select_leaf_rules(model),
        worst_rows=worst_predictions.select_worst_predictions(model, samples),
        training_plots=training.build_training_plots(metrics),
        row_summary=overview.build_row_summary(metrics),
        stage_times=overview.build_stage_times(seconds),
    )


def render_summary(model: FittedModel) -> str:
    """Return an HTML fragment without scripts. It needs only what a saved model holds."""
    return render_template("summary.html.jinja", **_build_summary_context(model))


def _build_summary_context(model: FittedModel) -> dict[str, object]:
    return {
        "target": model.target,
        "heading": overview.build_heading(model),
        "metric_cards": overview.build_metric_cards(model.metrics),
        "importance": model_summary.build_importance(model),
        "columns_by_role": overview.group_columns_by_role(model.metrics),
    }
