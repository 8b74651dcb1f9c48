"""The terminal output of a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from leaffold import __version__
from leaffold.core.data.folds import HOLDOUT_SCOPES
from leaffold.core.metrics_schema import HeadStageMetrics
from leaffold.log import log
from leaffold.pipeline.runner import TableSummary

_MAX_LISTED_NAMES = 40


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_interval(interval: Sequence[float] | None) -> str:
    return f"[{interval[0]:.4f}, {interval[1]:.4f}]" if interval else ""


def log_profile(summary: TableSummary) -> None:
    target = summary.target
    classes = f", {len(target.classes)} classes" if target.has_output_per_class else ""
    unlabelled = f"; {summary.unlabelled_count:,} without a label left out" if summary.unlabelled_count else ""
    rows = format_count(summary.row_count, "row")
    log.info(f"  leaffold {__version__}: {rows}{unlabelled}; task: {target.task_name}{classes}")
    for role in dict.fromkeys(summary.roles.values()):
        names = [name for name, column_role in summary.roles.items() if column_role == role]
        listed = [
            f"{name} ({summary.ignored[name]})" if name in summary.ignored else name
            for name in names[:_MAX_LISTED_NAMES]
        ]
        remainder = f" and {len(names) - len(listed):,} more" if len(names) > len(listed) else ""
        log.info(f"  {role:<12}{', '.join(listed)}{remainder}")


def log_holdout(metrics: HeadStageMetrics, scope_name: str) -> None:
    holdout: Mapping[str, Any] = metrics["holdout"]
    baseline: Mapping[str, Any] = metrics.get("holdout_without_text", {})
    if not holdout:
        return
    scope = HOLDOUT_SCOPES[scope_name]
    log.info(f"Holdout, {format_count(holdout['rows'], 'row')} {scope}, with 95% intervals:")
    seen_metrics: Mapping[str, Any] = metrics.get("holdout_seen", {})
    for name, interval in holdout["intervals"].items():
        without = f"   without text {baseline[name]:.4f}" if name in baseline else ""
        seen = f"   seen entities {seen_metrics[name]:.4f}" if name in seen_metrics else ""
        log.info(f"  {name:<10}{holdout[name]:.4f}  {format_interval(interval)}{without}{seen}")
