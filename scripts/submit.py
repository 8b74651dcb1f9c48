"""The body of ./spark-submit.sh: it runs the user's spark-submit command, with default settings and files added."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import shipping
from shipping import ROOT

from leaffold.spark.cluster.settings import (
    LOCAL_MASTER,
    LOOPBACK_SETTINGS,
    QUIET_SETTINGS,
    get_local_settings,
    get_local_variables,
)

# The options of spark-submit that take no value.
_FLAGS = {"--help", "-h", "--load-spark-defaults", "--supervise", "--usage-error", "--verbose", "-v", "--version"}
# Each option overrides the equivalent setting.
_SETTING_BY_OPTION = {
    "--master": "spark.master",
    "--remote": "spark.remote",
    "--deploy-mode": "spark.submit.deployMode",
    "--driver-memory": "spark.driver.memory",
    "--driver-java-options": "spark.driver.extraJavaOptions",
    "--py-files": "spark.submit.pyFiles",
    "--files": "spark.files",
    "--archives": "spark.archives",
}
# Each environment variable is the default of the equivalent setting.
_SETTING_BY_VARIABLE = {
    "MASTER": "spark.master",
    "SPARK_REMOTE": "spark.remote",
    "DEPLOY_MODE": "spark.submit.deployMode",
}
# By default, Spark waits ten minutes for lost executors before it fails a barrier stage.
_BARRIER_SETTINGS = {"spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": "3"}
_PROPERTY_LINE = re.compile(r"^[ \t]*([\w.-]+)[ \t=:]+(.*?)[ \t]*$", re.MULTILINE)
# The JVM prints these about Spark's launch options, and has no flag that turns them off.
_JVM_STARTUP_WARNING = re.compile(rb"WARNING: (Using incubator modules|package \S+ not in java\.base)")


@dataclass
class Submission:
    """A spark-submit command: its `options`, the `job` script with its arguments, and the effective `settings`."""

    options: list[str]
    job: list[str]
    settings: dict[str, str]

    def add_defaults(self, defaults: Mapping[str, str]) -> None:
        for key, value in defaults.items():
            if key not in self.settings:
                self.options += ["--conf", f"{key}={value}"]

    def prepend_value(self, option: str, value: str, separator: str = ",") -> None:
        """Put `value` before the user's values of a list option. Of a repeated option, spark-submit uses the last."""
        key = _SETTING_BY_OPTION[option]
        # On YARN these options correspond to other settings.
        if self.settings.get("spark.master") == "yarn" and option in ("--files", "--archives"):
            yarn_key = f"spark.yarn.dist.{option.removeprefix('--')}"
            self.settings.setdefault(key, self.settings.get(yarn_key, ""))
        self.settings[key] = separator.join(filter(None, [value, self.settings.get(key)]))
        self.options += [option, self.settings[key]]


def parse_submission(arguments: list[str], environment: Mapping[str, str]) -> Submission:
    options: list[str] = []
    option_values: list[tuple[str, str]] = []
    remaining = list(arguments)
    while remaining and remaining[0].startswith("-"):
        name, separator, value = remaining.pop(0).partition("=")
        if name in _FLAGS or not (separator or remaining):
            options.append(name)
            continue
        if not separator:
            value = remaining.pop(0)
        if name.endswith("properties-file"):
            value = _resolve_path(value)
        option_values.append((name, value))
        options += [name, value]
    if remaining:
        remaining[0] = _resolve_path(remaining[0])
    settings = _resolve_settings(option_values, environment, load_defaults="--load-spark-defaults" in options)
    return Submission(options, remaining, settings)


def prepare_command(arguments: list[str], environment: dict[str, str]) -> list[str]:
    """Return the command to run, and add the variables that it needs to `environment`."""
    submission = parse_submission(arguments, environment)
    master = submission.settings.get("spark.master", "local[*]")
    is_client_mode = submission.settings.get("spark.submit.deployMode") != "cluster"
    if is_client_mode:
        _configure_driver(submission, environment)
    if submission.job and "spark.remote" not in submission.settings:
        if LOCAL_MASTER.fullmatch(master) or master.startswith("local-cluster"):
            _configure_local_master(submission, environment)
        else:
            _ship_dependencies(submission, environment, is_client_mode)
            if re.match(r"spark://(127\.0\.0\.1|localhost):", master):
                environment.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
                submission.add_defaults(LOOPBACK_SETTINGS)
    environment["SPARK_HOME"] = shipping.get_spark_home(environment)
    return [f"{environment['SPARK_HOME']}/bin/spark-submit", *submission.options, *submission.job]


def _resolve_settings(
    option_values: list[tuple[str, str]], environment: Mapping[str, str], load_defaults: bool
) -> dict[str, str]:
    """Merge the settings in spark-submit's order of precedence: variables, files, `--conf`, dedicated options."""
    settings = {key: environment[name] for name, key in _SETTING_BY_VARIABLE.items() if name in environment}
    files = [value for name, value in option_values if name == "--properties-file"][-1:]
    if load_defaults or not files:
        conf_directory = environment.get("SPARK_CONF_DIR") or f"{shipping.get_spark_home(environment)}/conf"
        files.insert(0, f"{conf_directory}/spark-defaults.conf")
    files += [value for name, value in option_values if name == "--extra-properties-file"]
    for file in filter(os.path.isfile, files):
        settings.update(_PROPERTY_LINE.findall(Path(file).read_text()))
    for name, assignment in option_values:
        if name in ("--conf", "-c"):
            key, _, value = assignment.partition("=")
            settings[key] = value
    for name, value in option_values:
        if name in _SETTING_BY_OPTION:
            settings[_SETTING_BY_OPTION[name]] = value
    return settings


def _configure_driver(submission: Submission, environment: dict[str, str]) -> None:
    environment.setdefault("PYSPARK_DRIVER_PYTHON", sys.executable)
    submission.add_defaults({"spark.pyspark.driver.python": environment["PYSPARK_DRIVER_PYTHON"]})
    if not environment.get("LEAFFOLD_DEBUG"):
        log_config = (ROOT / "conf/log4j2.properties").as_uri()
        submission.prepend_value("--driver-java-options", f"-Dlog4j2.configurationFile={log_config}", separator=" ")


def _configure_local_master(submission: Submission, environment: dict[str, str]) -> None:
    environment.update(get_local_variables() | environment)
    settings = get_local_settings()
    java_options = settings.pop("spark.driver.extraJavaOptions")
    # The JVM does not start if two garbage collectors are selected.
    if not re.search(r"\+Use\w+GC", submission.settings.get("spark.driver.extraJavaOptions", "")):
        submission.prepend_value("--driver-java-options", java_options, separator=" ")
    submission.add_defaults(settings)


def _ship_dependencies(submission: Submission, environment: dict[str, str], is_client_mode: bool) -> None:
    if not is_client_mode and submission.settings["spark.master"].startswith("spark://"):
        sys.exit("Error: Spark has cluster deploy mode for Python only on YARN and Kubernetes. Use client mode.")
    submission.add_defaults(QUIET_SETTINGS | _BARRIER_SETTINGS)
    submission.prepend_value("--py-files", shipping.build_package_zip().as_uri())
    # A worker Python that the user names is assumed to have the libraries.
    if "spark.pyspark.python" not in submission.settings and "PYSPARK_PYTHON" not in environment:
        archive = shipping.build_environment_archive(environment.get("LEAFFOLD_EXTRAS"))
        submission.prepend_value("--archives", f"{archive.as_uri()}#leaffold-environment")
        submission.add_defaults({"spark.pyspark.python": "./leaffold-environment/python"})
    if not is_client_mode:
        _ship_config(submission)


def _ship_config(submission: Submission) -> None:
    """Send the job's `--conf` file to the working directory of a driver that starts on another machine."""
    for index, argument in enumerate(submission.job):
        prefix = "--conf=" if argument.startswith("--conf=") else ""
        is_config = bool(prefix) or submission.job[index - 1] == "--conf"
        file = Path(argument.removeprefix(prefix).removeprefix("file://")).expanduser()
        if is_config and file.is_file():
            copy = shipping.copy_config(file)
            submission.prepend_value("--files", copy.as_uri())
            submission.job[index] = prefix + copy.name


def _resolve_path(path: str) -> str:
    """Resolve a path such as jobs/fit.py against the checkout, unless it exists in the working directory."""
    return str(ROOT / path) if not os.path.exists(path) and (ROOT / path).is_file() else path


def main() -> None:
    environment = dict(os.environ)
    command = prepare_command(sys.argv[1:], environment)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda received, _: process.send_signal(received))
        for line in process.stderr or ():
            if not _JVM_STARTUP_WARNING.match(line):
                os.write(2, line)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
