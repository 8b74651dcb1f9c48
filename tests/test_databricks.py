import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import leaffold
from leaffold import LeaffoldError, cli
from leaffold.databricks import _to_cli_arguments, main
from leaffold.demo import products

ROOT = Path(__file__).parents[1]
BUNDLE = yaml.safe_load((ROOT / "databricks.yml").read_text())


def resolve_job(name, target="dev"):
    """Return the job with its variables substituted. An undefined variable raises KeyError."""
    variables = {key: variable["default"] for key, variable in BUNDLE["variables"].items() if "default" in variable}
    variables |= BUNDLE["targets"][target]["variables"]

    def substitute_variables(node):
        if isinstance(node, dict):
            return {key: substitute_variables(value) for key, value in node.items()}
        if isinstance(node, list):
            return [substitute_variables(item) for item in node]
        if full_match := re.fullmatch(r"\$\{var\.(\w+)\}", str(node)):
            return substitute_variables(variables[full_match[1]])
        return re.sub(r"\$\{var\.(\w+)\}", lambda match: variables[match[1]], node) if isinstance(node, str) else node

    return substitute_variables(BUNDLE["resources"]["jobs"][name])


def build_task_parameters(name, **overrides):
    job = resolve_job(name)
    values = {parameter["name"]: parameter["default"] for parameter in job["parameters"]} | overrides
    parameters = job["tasks"][0]["python_wheel_task"]["parameters"]
    return [
        re.sub(r"\{\{job\.parameters\.(\w+)\}\}", lambda match: values[match[1]], parameter) for parameter in parameters
    ]


@pytest.fixture
def schema(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    spark.sql(f"CREATE SCHEMA leaffold_dev LOCATION '{tmp_path / 'warehouse'}'")
    yield "spark_catalog.leaffold_dev"
    spark.sql("DROP SCHEMA leaffold_dev CASCADE")


@pytest.mark.parametrize("target", ["dev", "prod"])
@pytest.mark.parametrize("name", ["fit", "predict"])
def test_the_jobs_match_the_databricks_bundle_schema(name, target):
    jobs = pytest.importorskip("databricks.bundles.jobs")
    job = resolve_job(name, target)
    assert jobs.Job.from_dict(job).as_dict() == job
    job["tasks"][0]["new_cluster"]["num_worker"] = 1
    with pytest.raises(ValueError, match="num_worker"):
        jobs.Job.from_dict(job)


def test_the_jobs_default_parameters_are_valid_and_overwrite_nothing():
    fit, predict = (
        cli.build_parser().parse_args(list(_to_cli_arguments(build_task_parameters(name))))
        for name in ("fit", "predict")
    )
    assert (fit.conf, fit.set, fit.mlflow, fit.overwrite, predict.overwrite) == (None, [], None, False, False)
    assert predict.model == f"{fit.folder}/model"
    assert (
        cli.build_parser()
        .parse_args(list(_to_cli_arguments(build_task_parameters("predict", overwrite="True"))))
        .overwrite
    )


@pytest.mark.parametrize(
    "parameters",
    [[], ["fit", "--nonsense"], build_task_parameters("predict", overwrite="maybe"), build_task_parameters("predict")],
)
def test_a_failed_task_raises_an_error_and_does_not_exit(parameters):
    with pytest.raises(LeaffoldError):
        main(parameters)


def test_a_task_logs_the_version_and_returns_even_from_help(capsys):
    main(["--help"])
    assert capsys.readouterr().out.startswith(f"leaffold {leaffold.__version__}, from ")


@pytest.mark.slow
def test_the_bundle_builds_a_wheel_with_the_jobs_entry_point(tmp_path):
    command = shlex.split(BUNDLE["artifacts"]["wheel"]["build"])
    subprocess.run(
        [sys.executable, *(tmp_path if part == "dist" else part for part in command[1:])], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    distribution = metadata.PathDistribution(zipfile.Path(wheel, f"leaffold-{leaffold.__version__}.dist-info/"))
    for name in ("fit", "predict"):
        task = resolve_job(name)["tasks"][0]["python_wheel_task"]
        assert (distribution.name, distribution.entry_points[task["entry_point"]].load()) == (
            task["package_name"],
            main,
        )


@pytest.mark.slow
def test_the_jobs_run_on_tables_and_leave_the_session_running(spark, schema, tmp_path, monkeypatch):
    spark.createDataFrame(products(300)).write.saveAsTable(f"{schema}.products")
    overrides = {
        "fit": {
            "out": f"{schema}.features",
            "folder": f"{tmp_path}/fit",
            "set": "booster={max_depth: 2, n_estimators: 9}",
        },
        "predict": {"out": f"{schema}.scores", "model": f"{tmp_path}/fit/model"},
    }
    for name, values in overrides.items():
        monkeypatch.setattr(
            sys, "argv", ["leaffold", *build_task_parameters(name, data=f"{schema}.products", **values)]
        )
        main()
    assert spark.table(f"{schema}.features").where("description_score > 0").count() == 300
    assert spark.table(f"{schema}.scores").where("prediction = clicked").count() > 180


@pytest.mark.slow
def test_the_example_notebook_runs(spark, schema, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    widgets = SimpleNamespace(text=lambda name, default: None, get={"schema": schema, "folder": f"{tmp_path}/fit"}.get)
    displayed = []
    notebook_globals = {"spark": spark, "dbutils": SimpleNamespace(widgets=widgets), "display": displayed.append}
    runpy.run_path(str(ROOT / "examples" / "databricks_notebook.py"), notebook_globals)
    features, on_cluster, on_driver = displayed
    assert features.count() == 5000
    assert on_cluster.toPandas().prediction.tolist() == on_driver.prediction.tolist()
    assert mlflow.search_runs(["0"])["metrics.holdout.auc"].item() > 0.7
