import itertools
import json
import shutil

import pytest

from leaffold import LeaffoldError
from leaffold.io.output_directory import FIT_OUTPUTS, OutputDirectory
from leaffold.io.storage import Location

MANIFEST = json.dumps({"leaffold": "0.1.0", "files": {"model.json": ""}})
OLD_FILES = {
    "model/manifest.json": MANIFEST,
    "model/model.json": "old",
    "model/extra/old.npy": "old",
    "features/part-old": "old",
    "features/_SUCCESS": "",
    "metrics.json": "old",
}
NEW_FILES = {
    "model/manifest.json": MANIFEST,
    "model/model.json": "new",
    "features/part-new": "new",
    "features/_SUCCESS": "",
    "metrics.json": "new",
}


def create_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_contents(directory):
    """Return the text of each file except the record, and None for each empty directory."""
    return {
        str(path.relative_to(directory)): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
        if (path.is_file() or not any(path.iterdir())) and path != directory / "_leaffold.json"
    }


def commit_files(directory, files, overwrite=False, names=FIT_OUTPUTS, kind="table", **commit_options):
    output_directory = OutputDirectory(Location.parse(directory), overwrite, names, kind)
    output_directory.validate()
    output_directory.begin()
    output_directory.staging.delete()
    for name, text in files.items():
        (output_directory.staging / name).write(text.encode())
    output_directory.commit(**commit_options)


@pytest.mark.parametrize("names", [FIT_OUTPUTS, None])
@pytest.mark.parametrize("is_managed", [True, False])
def test_non_empty_directory_is_unchanged_without_overwrite(tmp_path, names, is_managed):
    if is_managed:
        commit_files(tmp_path, OLD_FILES, names=names)
    else:
        create_files(tmp_path, {"notes.txt": "user"})
    before = read_contents(tmp_path)
    with pytest.raises(LeaffoldError, match="--overwrite"):
        commit_files(tmp_path, NEW_FILES, names=names)
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("names", [FIT_OUTPUTS, None])
def test_overwrite_replaces_all_of_leaffolds_files_and_none_of_the_users(tmp_path, names):
    user_files = {"notes.txt": "user", "features/notes.txt": "user", "model/card.md": "user", "_work/a": "user"}
    commit_files(tmp_path, OLD_FILES, names=names)
    create_files(tmp_path, user_files)
    commit_files(tmp_path, NEW_FILES, overwrite=True, names=names)
    assert read_contents(tmp_path) == NEW_FILES | user_files


@pytest.mark.parametrize("name", ["model/weights.pt", "metrics.json", "features/a.parquet", "_leaffold_work/a"])
def test_user_entry_with_a_reserved_name_is_rejected(tmp_path, name):
    create_files(tmp_path, {name: "user"})
    with pytest.raises(LeaffoldError, match="not written by leaffold"):
        commit_files(tmp_path, NEW_FILES, overwrite=True)
    assert read_contents(tmp_path) == {name: "user"}


def test_user_table_is_not_mistaken_for_earlier_scores(tmp_path):
    create_files(
        tmp_path, user_files := {"part-0.parquet": "user", "_SUCCESS": "", "manifest.json": '{"name": "leaffold"}'}
    )
    with pytest.raises(LeaffoldError, match="not written by leaffold"):
        commit_files(tmp_path, {"part-0.parquet": "new"}, overwrite=True, names=None)
    assert read_contents(tmp_path) == user_files


@pytest.mark.parametrize("user_file", ["features/part-new", "metrics.json/inside"])
def test_user_file_that_conflicts_with_a_staged_one_stops_the_commit(tmp_path, user_file):
    commit_files(tmp_path, OLD_FILES)
    if user_file.startswith("metrics.json"):
        (tmp_path / "metrics.json").unlink()
    create_files(tmp_path, {user_file: "user"})
    before = read_contents(tmp_path)
    with pytest.raises(LeaffoldError, match="not written by leaffold"):
        commit_files(tmp_path, NEW_FILES, overwrite=True)
    assert before.items() <= read_contents(tmp_path).items()


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("kind", ["table", "model"])
def test_table_or_saved_model_never_replaces_a_fit(tmp_path, finished, kind):
    commit_files(tmp_path, OLD_FILES, finished=finished)
    with pytest.raises(LeaffoldError, match="holds an earlier fit"):
        commit_files(tmp_path, {"part-0": "new"}, overwrite=True, names=None, kind=kind)
    assert OLD_FILES.items() <= read_contents(tmp_path).items()


def test_model_saved_over_the_fitted_one_is_replaced_completely(tmp_path):
    commit_files(tmp_path, OLD_FILES)
    other = {"manifest.json": json.dumps({"leaffold": "0.1.0", "files": {"other.npy": ""}}), "other.npy": "other"}
    commit_files(tmp_path / "model", other, overwrite=True, names=None, kind="model")
    commit_files(tmp_path, NEW_FILES, overwrite=True)
    assert read_contents(tmp_path) == NEW_FILES


@pytest.mark.parametrize("source", ["same", "other"])
def test_a_finished_fit_drops_only_tables_made_from_other_data(tmp_path, source):
    commit_files(tmp_path, table := {"text_features/part-0": "a"}, finished=False, sources={"text": "same"})
    commit_files(tmp_path, NEW_FILES, overwrite=True, sources={"text": source, "leaves": "any"})
    assert read_contents(tmp_path) == NEW_FILES | (table if source == "same" else {})


@pytest.mark.parametrize(
    ("changed_stage", "expected"),
    [(None, {"model", "metrics.json", "features"}), ("model", {"features"}), ("leaves", set()), ("text", set())],
)
def test_stage_job_deletes_the_outputs_of_other_data_or_config(tmp_path, changed_stage, expected):
    fingerprints = dict.fromkeys(["text", "leaves", "model"], "old")
    commit_files(tmp_path, OLD_FILES, sources=fingerprints)
    later_sources = {stage: "new" if stage == changed_stage else "old" for stage in fingerprints}
    sources = {"text": later_sources.pop("text")}
    commit_files(
        tmp_path,
        {"text_features/part-0": "a"},
        overwrite=True,
        finished=False,
        sources=sources,
        later_sources=later_sources,
    )
    assert {name.partition("/")[0] for name in read_contents(tmp_path)} == {
        "text_features",
        "_leaffold_work",
        *expected,
    }


def test_stage_job_deletes_nothing_without_overwrite(tmp_path):
    commit_files(tmp_path, {"features/part-0": "a"}, finished=False, sources={"text": "old", "leaves": "old"})
    table = {"text_features/part-0": "a"}
    commit_files(tmp_path, table, finished=False, sources={"text": "old"}, later_sources={"leaves": "new"})
    assert "features/part-0" in read_contents(tmp_path)


@pytest.mark.parametrize("existing_files", [{}, {"part-old": "old"}])
def test_failed_write_is_rolled_back(tmp_path, existing_files):
    if existing_files:
        commit_files(tmp_path / "out", existing_files, names=None)
    before = read_contents(tmp_path)
    with (
        pytest.raises(ZeroDivisionError),
        OutputDirectory(Location.parse(tmp_path / "out"), overwrite=True).stage_replacement() as staging,
    ):
        (staging / "part-new").write(b"half")
        raise ZeroDivisionError
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("existing_files", [{}, OLD_FILES])
def test_crash_at_any_step_leaves_no_false_commit_marker_and_allows_a_rerun(tmp_path, monkeypatch, existing_files):
    class Crash(BaseException):
        pass

    def inject_crash(method):
        def call(*arguments):
            if next(steps) >= crash_step:
                raise Crash
            return method(*arguments)

        return call

    def select_entry(entry, files):
        return {name: text for name, text in files.items() if name.startswith(entry) and text is not None}

    for crash_step in itertools.count():  # noqa: B007 - `inject_crash` reads it.
        shutil.rmtree(directory := tmp_path / "out", ignore_errors=True)
        if existing_files:
            commit_files(directory, existing_files)
        steps = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("write", "move_to", "delete"):
                patch.setattr(Location, name, inject_crash(getattr(Location, name)))
            try:
                commit_files(directory, NEW_FILES, overwrite=bool(existing_files))
                break
            except Crash:
                remaining = read_contents(directory)
        for entry, marker in [("model/", "model/manifest.json"), ("features/", "features/_SUCCESS")]:
            assert marker not in remaining or select_entry(entry, remaining) in (
                select_entry(entry, OLD_FILES),
                select_entry(entry, NEW_FILES),
            )
        commit_files(directory, NEW_FILES, overwrite=bool(existing_files) or NEW_FILES.items() <= remaining.items())
        assert read_contents(directory) == NEW_FILES
    assert crash_step > len(NEW_FILES) * 2


def test_record_cannot_name_files_outside_its_directory(tmp_path):
    record = {"kind": "table", "finished": True, "files": ["../user", "part-old"]}
    create_files(tmp_path, {"user": "user", "out/_leaffold.json": json.dumps(record), "out/part-old": "old"})
    commit_files(tmp_path / "out", {"part-new": "new"}, overwrite=True, names=None)
    assert (tmp_path / "user").read_text() == "user"


@pytest.mark.parametrize("link", ["model", "model/extra", "features", "_leaffold_work", "_leaffold_work/new"])
def test_nothing_is_deleted_or_moved_through_a_linked_directory(tmp_path, link):
    commit_files(tmp_path / "out", OLD_FILES)
    create_files(tmp_path / "out", {"_leaffold_work/new/user": "user"})
    (tmp_path / "out" / link).rename(tmp_path / "outside")
    (tmp_path / "out" / link).symlink_to(tmp_path / "outside")
    before = read_contents(tmp_path / "outside")
    with pytest.raises(LeaffoldError, match=f"{link} is a symbolic link"):
        commit_files(tmp_path / "out", NEW_FILES, overwrite=True)
    assert read_contents(tmp_path / "outside") == before


@pytest.mark.parametrize("link", ["metrics.json", "_leaffold.json.partial"])
def test_linked_file_is_replaced_and_its_target_is_kept(tmp_path, link):
    commit_files(tmp_path / "out", OLD_FILES)
    create_files(tmp_path, {"user": "user"})
    (tmp_path / "out" / link).unlink(missing_ok=True)
    (tmp_path / "out" / link).symlink_to(tmp_path / "user")
    commit_files(tmp_path / "out", NEW_FILES, overwrite=True)
    assert (tmp_path / "user").read_text() == "user"
    assert read_contents(tmp_path / "out") == NEW_FILES


def test_error_names_a_damaged_record(tmp_path):
    create_files(tmp_path, {"_leaffold.json": "{"})
    with pytest.raises(LeaffoldError, match=r"_leaffold\.json is damaged"):
        commit_files(tmp_path, NEW_FILES, overwrite=True)


@pytest.mark.parametrize(
    ("out", "source"),
    [
        ("data", "data"),
        ("data/", "./data/a.csv"),
        ("data/out", "data"),
        ("data/out", "data/*"),
        ("data/a/b", "data/**/*.csv"),
        ("link/out", "data"),
        ("data", "link/a.csv"),
        ("other/../data", "data"),
        ("my data", "file:{cwd}/my%20data/a.csv"),
        ("file://{cwd}/data", "data"),
        ("data", "file://{cwd}/{{data,more}}/a.csv"),
    ],
)
def test_an_output_that_overlaps_the_input_is_refused(tmp_path, monkeypatch, out, source):
    monkeypatch.chdir(tmp_path)
    create_files(tmp_path, {"data/a.csv": "user"})
    (tmp_path / "link").symlink_to("data")
    with pytest.raises(LeaffoldError, match="overlap"):
        OutputDirectory(Location.parse(out.format(cwd=tmp_path)), overwrite=True).validate(
            [source.format(cwd=tmp_path)]
        )


@pytest.mark.parametrize(("out", "source"), [("data2", "data"), ("data/out", "data/*.csv"), ("data/out", "data/a")])
def test_output_beside_the_input_does_not_overlap(tmp_path, out, source):
    assert not Location.parse(tmp_path / out).overlaps(f"{tmp_path}/{source}")
