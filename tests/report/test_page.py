import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from core_fits import PRODUCT_ROLES, fit_and_report
from markupsafe import escape
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from leaffold.core.data.frames import to_arrow
from leaffold.core.metrics_schema import FitMetrics
from leaffold.demo import products
from leaffold.report.holdout import compute_ranking_curves
from leaffold.report.overview import build_choices

MARKUP_TEXT = "</script><img src=x onerror=\"document.title='ran'\"><b>$x^2$</b> {{ 7 * 7 }} & 价格 سعر"
FAST = {"booster": {"learning_rate": 0.3}, "head": {"select": False}}
FAST_WITHOUT_LEAVES = FAST | {"leaves": {"blocks": []}}


def strip_tags(markup):
    return html.unescape(re.sub("<.*?>", "", markup)).strip()


def get_titles(page):
    return [strip_tags(title) for title in re.findall("<h3>(.*?)</h3>", page)]


def get_figures(page):
    return [json.loads(html.unescape(figure)) for figure in re.findall('data-figure="(.*?)"', page)]


def get_panel(title, page):
    return page.partition(f"<h3>{title}</h3>")[2].partition("</figure>")[0]


def get_table_rows(title, page):
    _, *rows = re.findall("<tr>(.*?)</tr>", get_panel(title, page), re.DOTALL)
    return [[strip_tags(cell) for cell in re.findall("<td.*?>(.*?)</td>", row, re.DOTALL)] for row in rows]


@pytest.fixture(scope="module")
def fits():
    frame = products(1200)
    markup_frame = pd.DataFrame(
        {
            MARKUP_TEXT: frame["category"].replace("audio", MARKUP_TEXT),
            f"text {MARKUP_TEXT}": frame["description"].where(frame.index % 2 == 0, MARKUP_TEXT),
            f"price {MARKUP_TEXT}": frame["price"],
            f"kind {MARKUP_TEXT}": frame["clicked"].map({0: MARKUP_TEXT, 1: "b"}),
        }
    )
    markup_roles = dict(zip(["label", "text", "numeric", "categorical"], markup_frame.columns, strict=True))
    stumps = {"booster": {"max_depth": 1, "learning_rate": [0.3, 0.5]}, "head": {"select": False, "extras": []}}
    regression_roles = {"label": "price", "task": "regression", "categorical": "category", "numeric": "rating"}
    return {
        "binary": fit_and_report(frame, **PRODUCT_ROLES, **FAST),
        "multiclass": fit_and_report(markup_frame, **markup_roles, **stumps),
        "regression": fit_and_report(frame, **regression_roles, **FAST_WITHOUT_LEAVES),
    }


def test_page_has_the_plots_of_its_task(fits):
    common_titles = {
        "Rows",
        "Loss against the number of trees",
        "In the trees",
        "Column roles",
        "Time per stage",
        "Largest loss first",
    }
    titles_by_task = {
        "binary": {"AUC", "ROC", "Precision and recall", "Calibration", "Confusion matrix", "Strongest rules"},
        "multiclass": {"Log loss", "Calibration", "Confusion matrix", "Combinations tried", f"price {MARKUP_TEXT}"},
        "regression": {"RMSE", "Residuals", "Actual against predicted"},
    }
    for task, (_, page) in fits.items():
        assert common_titles | titles_by_task[task] <= set(get_titles(page))


def test_plots_show_the_predictions_that_the_metrics_measure(fits):
    """The saved model was refitted with the holdout, so its predictions would score higher."""
    model, page = fits["binary"]
    holdout = model.metrics["holdout"]
    roc = get_figures(page)[0]["data"][0]
    recall = np.array(roc["y"])
    assert np.diff(roc["x"]) @ (recall[1:] + recall[:-1]) / 2 == pytest.approx(holdout["auc"], abs=2e-3)
    counts = np.array([row[1:3] for row in get_table_rows("Confusion matrix", page)[:2]], int)
    assert (counts.sum(), counts.trace() / counts.sum()) == pytest.approx((holdout["rows"], holdout["accuracy"]))
    frame = products(1200)
    folds = model.fitted.featurizer.folds
    holdout_frame = frame[folds.get_model_indices(to_arrow(frame)) == folds.model_by_split[-1]]
    refitted_scores = np.stack(model.predict(holdout_frame)["probability"])[:, 1]
    assert roc_auc_score(holdout_frame["clicked"], refitted_scores) > holdout["auc"] + 4e-3


def test_ranking_curves_are_aligned_by_threshold():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=500)
    score = rng.random(500).round(2)
    weight = rng.uniform(0.5, 2, 500)
    false_positive_rate, recall, precision = compute_ranking_curves(y, score, weight)
    expected_roc = roc_curve(y, score, sample_weight=weight, drop_intermediate=False)
    np.testing.assert_allclose([false_positive_rate, recall], np.array(expected_roc[:2])[:, 1:])
    np.testing.assert_allclose(precision, precision_recall_curve(y, score, sample_weight=weight)[0][-2::-1])
    true_positives = recall * weight[y == 1].sum()
    false_positives = false_positive_rate * weight[y == 0].sum()
    np.testing.assert_allclose(precision, true_positives / (true_positives + false_positives))


def test_top_words_are_those_that_determine_the_label(fits):
    word_section = fits["binary"][1].partition("<h2>Words</h2>")[2]
    positive_bars, negative_bars = re.findall(r'<div class="bars">(.*?)</div>', word_section, re.DOTALL)[:2]
    assert 'title="handmade"' in positive_bars
    assert 'title="scratched"' in negative_bars


def test_worst_predictions_are_mispredicted_input_rows(fits):
    frame = products(1200).set_index("product_id")
    rows = get_table_rows("Largest loss first", fits["binary"][1])
    assert len(rows) == 10
    for actual, predicted, product_id, description, *_ in rows:
        assert frame.loc[int(product_id), ["clicked", "description"]].tolist() == [int(actual), description]
        assert predicted[0] != actual


def test_per_class_columns_share_one_importance(fits):
    model, _ = fits["multiclass"]
    shares = model.metrics["importance"]["shares"]
    assert f"text {MARKUP_TEXT}_score" in shares
    assert not shares.keys() & {feature.name for feature in model.fitted.featurizer.features if feature.family}


def test_metrics_hold_no_samples_and_summary_holds_no_scripts(fits):
    model, _ = fits["multiclass"]
    # `FitMetrics` declares no key that quotes a row.
    assert json.loads(json.dumps(model.metrics)).keys() <= FitMetrics.__annotations__.keys()
    summary = model._repr_html_()
    assert f"{model.metrics['holdout']['log_loss']:.4f}" in summary
    assert str(escape(MARKUP_TEXT)) in summary
    assert not re.search("<(script|img)", summary)


def test_repeated_texts_get_metrics_for_new_and_seen_entities(fits):
    rng = np.random.default_rng(0)
    entities = np.arange(1200) % 150
    click_rates = rng.beta(0.5, 0.5, 150)
    frame = products(1200)
    frame["description"] = frame["description"].to_numpy()[entities]
    frame["clicked"] = (rng.random(1200) < click_rates[entities]).astype(int)
    model, page = fit_and_report(frame, **PRODUCT_ROLES, **FAST_WITHOUT_LEAVES)
    expected_rows = [
        [title, str(scores["rows"]), *(f"{scores[name]:.4f}" for name in ("auc", "log_loss", "accuracy"))]
        for title, scores in (("New", model.metrics["holdout"]), ("Seen", model.metrics["holdout_seen"]))
    ]
    assert get_table_rows("New and seen entities", page) == expected_rows
    assert "An entity is the rows that share description." in get_panel("New and seen entities", page)
    assert "Of entities that training did not see" in get_panel("Rows", page)
    assert "Of entities that training did not see" in get_panel("Rows", model._repr_html_())
    assert "New and seen entities" not in get_titles(fits["multiclass"][1])


@pytest.mark.parametrize("row_count", [3, 400])
def test_page_states_that_there_is_no_holdout(row_count):
    frame = products(row_count).assign(clicked=np.arange(row_count) % 2)
    _, page = fit_and_report(frame, **PRODUCT_ROLES, **FAST_WITHOUT_LEAVES, folds={"holdout": 0})
    assert "had no holdout" in page
    assert "Column roles" in get_titles(page)
    assert "ROC" not in get_titles(page)


STUMPS = {"booster": {"max_depth": 1, "n_estimators": 20}}
EDGE_CASES = {
    "only text": (120, {"text": "description"}),
    "only empty text": (120, {"text": "blank", **STUMPS}),
    "few holdout rows": (31, {"numeric": "price", "text": "description"}),
    "constant label": (120, {"label": "one", "task": "regression", "numeric": "price", "text": "description"}),
    "huge label": (120, {"label": "huge", "task": "regression", "numeric": ["price", "non_finite"], **STUMPS}),
    "one positive": (120, {"label": "rare", "categorical": "category", "text": "description"}),
    "zero weights": (120, {"weight": "rating_over_3", "numeric": "non_finite", "text": "description"}),
    "time": (120, {"time": "day", "numeric": "day", "text": "description", **STUMPS}),
    "groups": (120, {"group": "category", "numeric": "price", "categorical": "blank"}),
    "split scheme": (120, {"text": "description", "folds": {"scheme": "split"}}),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_renders_without_nan(case):
    row_count, settings = EDGE_CASES[case]
    frame = products(row_count).assign(
        blank=None,
        one=1.0,
        rare=np.arange(row_count) == 0,
        huge=lambda frame: 1e15 * frame["price"],
        non_finite=np.resize([np.inf, -np.inf, np.nan, 1], row_count),
        rating_over_3=lambda frame: frame["rating"].gt(3).astype(float),
        day=pd.date_range("2024", periods=row_count),
    )
    _, page = fit_and_report(frame, **{"label": "clicked"} | FAST | settings)
    assert "Largest loss first" in get_titles(page)
    assert not re.search(r"\bnan\b", page.partition("</main>")[0], re.IGNORECASE)


def test_confusion_matrix_merges_rare_classes():
    frame = pd.DataFrame({"y": np.arange(1000) % 200, "x": np.arange(1000.0)})
    frame["text"] = "word" + frame["y"].astype(str)
    settings = {"booster": {"n_estimators": 1}, "text_model": {"joint": False, "C": 1}}
    model, page = fit_and_report(frame, label="y", text="text", numeric="x", **FAST_WITHOUT_LEAVES | settings)
    matrix = get_table_rows("Confusion matrix", page)
    assert np.array([row[1:-1] for row in matrix[:-1]], int).sum() == model.metrics["holdout"]["rows"]
    assert len(matrix) == 17
    assert "188 more classes" in page


@pytest.mark.parametrize("head", [{"kind": "linear"}, {"leaves": "score"}, {"kind": "blend"}], ids=str)
def test_head_that_reads_leaves_gets_their_ablation(head):
    is_blend = head.get("kind") == "blend"
    if is_blend:
        pytest.importorskip("torch")
        head = head | {"network": {"epochs": 2, "folds": 1}}
    model, page = fit_and_report(products(400), **PRODUCT_ROLES, **FAST | {"head": head | {"select": False}})
    auc_by_model = {row[0]: row[1] for row in get_table_rows("On the holdout", page)}
    assert auc_by_model["Without leaves"] == f"{model.metrics['holdout_without_leaves']['auc']:.4f}"
    assert sum(model.metrics["importance"]["shares"].values()) == pytest.approx(1)
    assert ("Blend" in get_titles(page)) == ("Loss of the leafnet head" in get_titles(page)) == is_blend


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_browser_draws_every_plot_and_executes_nothing_from_the_data(fits, task, tmp_path):
    _, page = fits[task]
    path = tmp_path / "report.html"
    path.write_text(page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync enable-logging=stderr dump-dom"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    options = [f"--{flag}" for flag in flags.split()]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}/profile", path.as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    dom = result.stdout.partition("<main")[2].partition("</main>")[0]
    figures = get_figures(page)
    assert dom.count('class="cartesianlayer"') == len(figures) >= 4
    assert len(re.findall('class="trace (?:scatter|bars)', dom)) == sum(len(figure["data"]) for figure in figures)
    assert "CONSOLE" not in result.stderr  # Script errors, and anything that the page tried to fetch.
    assert "<title>ran" not in result.stdout
    if task == "multiclass":
        dom_without_attributes = re.sub(r'="[^"]*"', "", dom)
        assert "<img" not in dom_without_attributes
        assert html.escape(MARKUP_TEXT, quote=False) in re.findall('class="legendtext"[^>]*>(.*?)</text>', dom)


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_best_parameter_combination_is_listed_first(metric):
    booster = {"max_depth": [1, 3, 8], "learning_rate": 0.3, "eval_metric": metric}
    settings = FAST_WITHOUT_LEAVES | {"booster": booster}
    model, page = fit_and_report(products(800, interaction=2), **PRODUCT_ROLES, **settings)
    depths = re.findall(r"<td[^>]*>max_depth (\d)", page)
    assert len(depths) == 3 and int(depths[0]) == model.metrics["booster"]["max_depth"]


@pytest.mark.parametrize(("higher_is_better", "expected"), [(False, [None, "why"]), (True, ["why", None])])
def test_choice_shows_its_reason_if_the_losses_contradict_it(higher_is_better, expected):
    losses = {"loss_with": 0.4, "loss_without": 0.5, "why": "why"}
    choices = {"dates": losses | {"used": True}, "joint_parts": losses | {"used": False}}
    metrics = {"choices": choices, "cross_validation": {"higher_is_better": higher_is_better}}
    assert [choice.reason for choice in build_choices(metrics)] == expected
