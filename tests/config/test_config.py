import json
from pathlib import Path

import pytest
import yaml

from leaffold import LeaffoldError
from leaffold.config import make_config, parse_assignments
from leaffold.io.config_file import load_config


def test_set_takes_dotted_keys_and_yaml_values_over_the_file(tmp_path):
    (tmp_path / "conf.yaml").write_text("label: y\ntext: title\nfolds: {count: 3, holdout: 0.1}\n")
    overrides = parse_assignments(["folds.count=4", "booster.max_depth=[2, 3]", "booster.eta=1e-2", "id=7"])
    config = load_config(tmp_path / "conf.yaml", overrides)
    assert (config.folds.count, config.folds.holdout, config.text, config.id) == (4, 0.1, ["title"], "7")
    assert (config.booster.max_depth, config.booster.learning_rate) == ([2, 3], [0.01])


def test_all_errors_are_reported_in_one_line():
    with pytest.raises(LeaffoldError) as caught:
        make_config({"label": "y", "folds": {"cuont": 3}, "text_model": {"ngrams": 0}})
    assert "'cuont'. Did you mean 'count'?" in str(caught.value)
    assert "text_model.ngrams" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs 'label'"),
        ({"label": "y", "txet": []}, "Did you mean 'text'?"),
        ({"label": "y", "numeric": ["y"]}, "both numeric and label"),
        ({"label": "y", "weight": "y"}, "both weight and label"),
        ({"label": "y", "text": "a", "ignore": "a"}, "both ignore and text"),
        ({"label": "y", "group": "a", "time": "b"}, "group or time"),
    ],
)
def test_a_bad_config_names_its_error(settings, message):
    with pytest.raises(LeaffoldError, match=message):
        make_config(settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it_reads_alike(tmp_path, encoding):
    (tmp_path / "conf.yaml").write_bytes("label: Größe\r\ntext: [a]\r\n".encode(encoding))
    assert load_config(tmp_path / "conf.yaml") == make_config({"label": "Größe", "text": ["a"]})


def test_the_shipped_configs_are_valid():
    configs = [load_config(path) for path in (Path(__file__).parents[2] / "conf").glob("*.yaml")]
    assert any(config.folds.holdout == 0 and config.leaves.mode == "hybrid" for config in configs)


def test_names_and_categories_stay_as_written(tmp_path):
    (file := tmp_path / "conf.yaml").write_text(
        "label: on\nignore: [no, 2024_01, 2024-01-31, 10:30]\nfolds: {refit: no, count: 010}\n"
        "leaves: {sample: 10_000, blocks: [{model: m.ubj, categories: {zip: [01234, 7]}}]}\n"
    )
    config = load_config(file)
    assert (config.label, config.ignore) == ("on", ["no", "2024_01", "2024-01-31", "10:30"])
    assert config.leaves.blocks[0].categories == {"zip": ["01234", "7"]}
    assert (config.folds.refit, config.folds.count, config.leaves.sample) == (False, 10, 10_000)


@pytest.mark.parametrize("text", ["Unnamed: 0", "#reviews", "item #", "|", ",", "-", "\t"])
def test_set_takes_plain_text_as_it_is(text):
    assert parse_assignments([f"ignore={text}"]) == {"ignore": text}


def test_json_may_have_tabs_and_escapes(tmp_path):
    (file := tmp_path / "task.json").write_text(json.dumps({"label": "👍", "booster": {"gamma": 1e-5}}, indent="\t"))
    assert (load_config(file).label, load_config(file).booster.expand_grid()) == ("👍", [{"gamma": 1e-5}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("conf.yaml", "label: y\nignore: leak\nignore: note\n", "'ignore' is given twice"),
        ("conf.json", '{"label": "y", "ignore": "leak", "ignore": "note"}', "'ignore' is given twice"),
        ("conf.yaml", "label: y\nignore: [Unnamed: 0]\n", "colon in quotes"),
    ],
)
def test_a_file_that_would_lose_a_name_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LeaffoldError, match=message):
        load_config(tmp_path / name)


@pytest.mark.parametrize("name", [".50", "+1.50", "1.5", "1.5e+3"])
def test_float_used_as_a_name_keeps_its_source_text(name):
    config = make_config(None, parse_assignments([f"label={name}"]))
    assert config.label == name
    assert make_config({"label": "y"}, parse_assignments([f"ignore=[{name}]"])).ignore == [name]


def test_float_passed_to_a_library_is_a_plain_float():
    config = load_config(
        {"label": "y"}, parse_assignments(["booster.gamma=[.inf]", "leaves.blocks={params: {a: .50}}"])
    )
    assert str(config.booster.expand_grid()[0]["gamma"]) == "inf"
    assert str(config.leaves.blocks[0].params["a"]) == "0.5"


def test_a_name_keeps_its_spelling_and_a_number_its_value():
    config = make_config(None, parse_assignments(["label=2024.10", "ignore=[1.50, 1.5e+3]", "booster.subsample=0.80"]))
    assert (config.label, config.ignore) == ("2024.10", ["1.50", "1.5e+3"])
    assert config.booster.expand_grid()[0]["subsample"] == 0.8
    assert "subsample: 0.8\n" in yaml.safe_dump(config.model_dump(mode="json"))
