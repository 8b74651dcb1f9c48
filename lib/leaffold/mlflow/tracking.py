"""Logging a fit as an MLflow run."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from leaffold import __version__, report
from leaffold.config import Config
from leaffold.core.fitted_model import FittedModel
from leaffold.core.inspection.report_samples import ReportSamples
from leaffold.errors import LeaffoldError
from leaffold.log import log
from leaffold.mlflow.flavor import log_model
from leaffold.model import Model

_LOGGED_METRIC_KEYS = ("holdout", "holdout_seen", "holdout_without_text", "trees", "rows", "seconds")
_MAX_PARAM_LENGTH = 6000


class Tracker:
    """Logs to `experiment` or, if it is None, to the active run or a new run in MLflow's default experiment."""

    def __init__(self, experiment: str | None):
        """Open the tracking store, so that a wrong URI fails before the fit."""
        self.experiment_id = None
        try:
            client = mlflow.MlflowClient()
            if experiment is None:
                client.search_experiments(max_results=1)
            elif not (existing := client.get_experiment_by_name(experiment)):
                self.experiment_id = client.create_experiment(experiment)
            elif existing.lifecycle_stage == "active":
                self.experiment_id = existing.experiment_id
            else:
                raise LeaffoldError(f"The MLflow experiment {experiment!r} is deleted. Restore it, or name another.")
        except (MlflowException, OSError) as error:
            raise LeaffoldError(f"Cannot use MLflow at {mlflow.get_tracking_uri()}: {error}") from error

    def log(self, model: FittedModel, config: Config, samples: ReportSamples, seconds: dict[str, float]) -> None:
        """Log the config, the metrics, the report and the pyfunc. `seconds` has each stage's duration."""
        metrics: dict[str, Any] = {**model.metrics} | {"seconds": seconds}
        settings = config.model_dump(mode="json")
        with self._open_run() as run:
            mlflow.set_tag("leaffold.version", __version__)
            mlflow.log_params({key: str(value)[:_MAX_PARAM_LENGTH] for key, value in _flatten(settings)})
            flat_metrics = _flatten({key: metrics[key] for key in _LOGGED_METRIC_KEYS if key in metrics})
            mlflow.log_metrics({key: value for key, value in flat_metrics if _is_finite_number(value)})
            mlflow.log_dict(settings, "config.yaml")
            mlflow.log_dict(metrics, "metrics.json")
            mlflow.log_text(report.render_page(model, samples, seconds), "report.html")
            model_info = log_model(Model(model))
        log.info(f"Logged MLflow run {run.info.run_id}, with the model {model_info.model_uri}")

    def _open_run(self) -> AbstractContextManager[mlflow.ActiveRun]:
        """MLflow cannot change a parameter, so a second fit within one run gets a child run."""
        active_run = mlflow.active_run()
        if active_run and self.experiment_id in (None, active_run.info.experiment_id):
            if "label" not in mlflow.get_run(active_run.info.run_id).data.params:
                return nullcontext(active_run)
            return mlflow.start_run(experiment_id=active_run.info.experiment_id, nested=True)
        return mlflow.start_run(experiment_id=self.experiment_id, nested=active_run is not None)


def _flatten(nested: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs, without unset values. Characters that MLflow rejects become underscores."""
    for key, value in nested.items():
        name = prefix + re.sub(r"[^\w -]", "_", str(key))
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        elif value not in (None, []):
            yield name, value


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
