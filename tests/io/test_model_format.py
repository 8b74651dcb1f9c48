import hashlib
import json
import shutil
from pathlib import Path

import pytest

import leaffold
from leaffold import LeaffoldError
from leaffold.io.model_format import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"
CURRENT_FIXTURES = FIXTURES / f"format-{FORMAT}"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(CURRENT_FIXTURES / "binary" / "model", tmp_path / "model")


def rewrite_json(model_directory, name, change):
    """Change a JSON file as another version would have written it: with a matching checksum."""
    content = json.loads((model_directory / name).read_text())
    change(content)
    (model_directory / name).write_text(json.dumps(content))
    if name != "manifest.json":
        digest = hashlib.sha256((model_directory / name).read_bytes()).hexdigest()
        rewrite_json(model_directory, "manifest.json", lambda manifest: manifest["files"].update({name: digest}))


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_error_names_any_damaged_file(model_directory, damage):
    for file in [file for file in model_directory.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        if damage == "missing":
            file.unlink()
        else:
            file.write_bytes(
                content[: len(content) // 2] if damage == "truncated" else content[:-1] + bytes([content[-1] ^ 1])
            )
        with pytest.raises(LeaffoldError, match=file.name):
            leaffold.load(model_directory)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "manifest.json",
            lambda data: data.update(format=FORMAT + 1, files=0),
            f"manifest.json has model format {FORMAT + 1}",
        ),
        ("manifest.json", lambda data: data["files"].pop("arrays/0.npy"), "arrays/0.npy"),
        ("manifest.json", lambda data: data["files"].update({"../other": ""}), "other is missing"),
        ("model.json", lambda data: data["fields"].update(novelty=1), "model.json .* 'novelty', which needs a later"),
        ("model.json", lambda data: data["fields"]["head"].update(kind="os.system"), "model.json .* 'os.system'"),
        ("model.json", lambda data: data["fields"].pop("head"), "model.json is damaged"),
        ("model.json", lambda data: data.update(data["fields"]["head"]), "model.json does not describe a whole model"),
    ],
)
def test_error_names_the_file_of_a_newer_or_inconsistent_model(model_directory, name, change, message):
    rewrite_json(model_directory, name, change)
    with pytest.raises(LeaffoldError, match=message):
        leaffold.load(model_directory)


def test_overwrite_deletes_no_file_that_the_manifest_names_through_a_symlink(model_directory, tmp_path):
    (tmp_path / "user.txt").write_text("user")
    (model_directory / "link").symlink_to(tmp_path)
    rewrite_json(model_directory, "manifest.json", lambda manifest: manifest["files"].update({"link/user.txt": ""}))
    with pytest.raises(LeaffoldError, match="link is a symbolic link"):
        leaffold.load(CURRENT_FIXTURES / "binary" / "model").save(model_directory, overwrite=True)
    assert (tmp_path / "user.txt").exists()


def test_loading_a_fit_directory_suggests_its_model(model_directory):
    with pytest.raises(LeaffoldError, match=r"Did you mean .*model\?"):
        leaffold.load(model_directory.parent)


def test_save_needs_overwrite_and_leaves_only_model_and_user_files(model_directory):
    other_model = leaffold.load(CURRENT_FIXTURES / "regression" / "model")
    with pytest.raises(LeaffoldError, match="overwrite"):
        other_model.save(model_directory)
    (model_directory / "card.md").write_text("user")
    other_model.save(model_directory, overwrite=True)
    expected_files = {*json.loads((model_directory / "manifest.json").read_text())["files"], "manifest.json", "card.md"}
    assert {
        str(file.relative_to(model_directory)) for file in model_directory.rglob("*") if file.is_file()
    } == expected_files
    assert leaffold.load(model_directory).classes == []
