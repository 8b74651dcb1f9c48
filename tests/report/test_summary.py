import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import leaffold
from leaffold.report import render_summary

FIRST_RELEASE_MODEL = Path(__file__).parents[1] / "fixtures/format-1/binary/model"


def test_summary_renders_a_model_of_the_first_release():
    model = leaffold.load(FIRST_RELEASE_MODEL)
    summary = model._repr_html_()
    titles = re.findall("<h3>(.*?)</h3>", summary)
    assert titles == ["AUC", "Log loss", "Accuracy", "Rows", "In the trees", "Column roles"]
    assert f"{model.metrics['holdout']['auc']:.4f}" in summary
    assert "Set aside before any fitting" in summary


def test_summary_renders_a_head_of_an_unknown_class():
    class CustomHead:
        pass

    fitted = leaffold.load(FIRST_RELEASE_MODEL).fitted
    metrics = fitted.metrics | {"head": "custom", "importance": {"method": "shuffle", "shares": {"price": 1.0}}}
    summary = render_summary(replace(fitted, head=CustomHead(), metrics=metrics))
    assert "custom head" in summary
    assert "100.0%" in summary.partition("<h3>In the head</h3>")[2]


def test_templates_load_from_a_zip_archive(tmp_path):
    package = Path(leaffold.__file__).parent
    archive_path = tmp_path / "leaffold.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for path in package.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(package.parent))
    program = "import sys, leaffold; print(leaffold.__file__); print(ascii(leaffold.load(sys.argv[1])._repr_html_()))"
    environment = os.environ | {"PYTHONPATH": str(archive_path)}
    output = subprocess.check_output([sys.executable, "-c", program, FIRST_RELEASE_MODEL], env=environment, text=True)
    module_path, summary = output.splitlines()
    assert module_path.startswith(str(archive_path))
    assert summary == ascii(leaffold.load(FIRST_RELEASE_MODEL)._repr_html_())
