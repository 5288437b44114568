"""The photo commands on the command line."""

import csv
import json
import os
import re

import pytest
from bs4 import BeautifulSoup
from helpers import create_photo_model, load_photo_model, read_directory_files, write_photos

from everlearn import UserError
from everlearn.photos import report

SPECIAL_NAMES = {
    "a": "<img src=x onerror=alert(1)>",
    "b": "=HYPERLINK(1)",
    "c": "[red]\x1b[2J:smile:",
}


def test_learn_predict_and_evaluate_on_the_command_line(run_cli, tmp_path, pretrained):
    model = tmp_path / "model"
    test_directory = write_photos(tmp_path / "test", "abc", 2, seed=9)
    status, _, stderr = run_cli(
        "learn", model, write_photos(tmp_path / "1", "ab", 6), "--backbone", pretrained
    )
    assert status == 0
    assert "Found 12 photos of 2 classes (2 new)" in stderr

    flat = write_photos(tmp_path / "2", "c", 6) / "c"
    (flat / "labels.csv").write_text("path,label\n" + "".join(f"c0-{n}.png,c\n" for n in range(5)))
    status, stdout, stderr = run_cli(
        "learn", model, flat, "--labels", flat / "labels.csv", "--check", test_directory
    )
    assert status == 0
    assert re.search(r"^\(all\) +4 +100.0 +100.0 +\+0.0$", stdout, re.MULTILINE)
    assert "5 photos of 1 class (1 new)" in stderr
    assert "5 photos and 1 new class." in stdout
    assert "Skipped 1 file:" in stderr

    results = json.loads(run_cli("predict", model, test_directory, "--top", 2, "--json")[1])
    assert [result["label"] for result in results] == list("aabbcc")
    assert {"path", "label", "confidence", "unknown", "top"} <= results[0].keys()
    assert [set(entry) for entry in results[0]["top"]] == [{"label", "confidence"}] * 2
    scores = json.loads(run_cli("evaluate", model, test_directory, "--json")[1])
    assert (scores["accuracy"], scores["images"]) == (100, 6)
    assert scores["classes"]["c"] == {"accuracy": 100, "images": 2}


def test_versions_and_classes_from_the_command_line(run_cli, model):
    def run_and_list_classes(*arguments):
        assert run_cli(*arguments)[0] == 0
        return json.loads(run_cli("info", model, "--json")[1])["classes"]

    assert run_and_list_classes("classes", "rename", model, "a", "007") == ["007", "b", "c"]
    assert run_and_list_classes("classes", "merge", model, "007", "c", "--into", "x") == ["x", "b"]
    assert run_and_list_classes("classes", "retire", model, "b") == ["x"]
    assert run_and_list_classes("rollback", model) == ["x", "b"]
    assert run_and_list_classes("rollback", model, "--to", 1) == ["a", "b", "c"]
    assert "retired ['b']" in run_cli("info", model)[1]
    assert run_and_list_classes("prune", model, "--keep", 1) == ["a", "b", "c"]


def test_a_refused_update_exits_3_and_shows_the_drop_by_class(run_cli, model, tmp_path):
    conflicting = write_photos(
        tmp_path / "conflicting", "ab", 40, seed=5, rename="copy of {}".format
    )
    status, stdout, stderr = run_cli("learn", model, conflicting)
    assert status == 3
    assert re.search(r"^a +12 +100.0 +\d+.\d +-\d", stdout, re.MULTILINE)
    assert re.search(r"--max-drop \d+ to accept it", stderr.splitlines()[-1])
    assert run_cli("learn", model, conflicting, "--max-drop", 100)[0] == 0


def test_the_library_names_a_parameter_and_the_command_names_its_option(run_cli, model, tmp_path):
    with pytest.raises(UserError, match="`max_drop` is -1"):
        load_photo_model(model).learn(tmp_path, max_drop=-1)
    assert "--max-drop is -1" in run_cli("learn", model, tmp_path, "--max-drop", -1)[2]


def test_an_update_that_cannot_be_measured_gives_a_warning(run_cli, tmp_path):
    model = tmp_path / "model"
    create_photo_model(model, write_photos(tmp_path / "1", "ab"), "finetune")
    status, _, stderr = run_cli("learn", model, write_photos(tmp_path / "2", "c"))
    assert status == 0
    assert "is not measured" in stderr
    assert "not calibrated" in stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("learn new nowhere", "does not exist"),
        ("learn new photos/d", "--labels"),
        ("learn new photos --classes middle", "top, leaf"),
        ("learn new photos --labels none.csv", "does not exist"),
        ("learn new photos --add dlc", "frozen keeps none"),
        ("learn new photos --backbone resnet23", "Did you mean resnet"),
        ("learn new photos --device cuda:0,cuda:1", "not available"),
        ("learn new photos --method wa --recipe fast --memory 1kB", "too few"),
        ("learn photos model", "holds no photos"),
        ("learn broken photos", "not a model directory"),
        ("learn model broken", "No photo can be learned"),
        ("learn model photos --max-drop -1", "--max-drop is -1"),
        ("learn model photos --method wa", "method was 'frozen'"),
        ("learn model photos --check photos", "no class 'd'"),
        ("predict new photos", "holds no model"),
        ("predict model nowhere.jpg", "does not exist"),
        ("predict model photos --top 0", "--top is 0"),
        ("predict model photos --compute 0.7", "--add exits"),
        ("predict model photos --csv photos/d/d0-0.png", "not the name of a .csv"),
        ("evaluate model photos", "no class 'd'"),
        ("evaluate model photos --report no/page.html", "does not exist"),
        ("export model photos", "not the name of a .onnx"),
        ("info photos", "holds no model"),
        ("rollback model", "no version before 1"),
        ("prune model --keep 0", "at least 1"),
        ("classes retire model z", "Unknown class"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(
    run_cli, model, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", "def", 2)
    (tmp_path / "broken" / "x").mkdir(parents=True)
    (tmp_path / "broken" / "x" / "1.jpg").write_text("not a photo")
    before = read_directory_files(tmp_path)
    status, stdout, stderr = run_cli(*arguments.split())
    assert (status, stdout) == (2, "")
    assert cause in stderr.splitlines()[-1]
    assert read_directory_files(tmp_path) == before


@pytest.fixture
def special_names_model(tmp_path):
    """A model whose class names contain markup, and mislabelled photos whose names do too."""
    create_photo_model(
        tmp_path / "model", write_photos(tmp_path / "train", "abc", rename=SPECIAL_NAMES.get)
    )
    swapped = {"a": SPECIAL_NAMES["b"], "b": SPECIAL_NAMES["a"], "c": SPECIAL_NAMES["c"]}
    test_directory = write_photos(tmp_path / "test", "abc", 2, seed=9, rename=swapped.get)
    photo = test_directory / SPECIAL_NAMES["b"] / "a9-0.png"
    photo.rename(photo.with_name('"><script>\x1b.png'))
    return tmp_path / "model", test_directory


def test_names_are_escaped_in_a_terminal(run_cli, special_names_model):
    model, test_directory = special_names_model
    for arguments in (
        ["info", model],
        ["predict", model, test_directory],
        ["evaluate", model, test_directory],
    ):
        _, stdout, stderr = run_cli(*arguments)
        assert "[red]\\x1b[2J:smile:" in stdout
        assert "\x1b" not in stdout + stderr
    _, stdout, stderr = run_cli("learn", model, test_directory, "--max-drop", 100)
    assert "\x1b" not in stdout + stderr


def test_names_are_escaped_in_a_spreadsheet_and_read_back(
    run_cli, special_names_model, tmp_path, monkeypatch
):
    model, test_directory = special_names_model
    monkeypatch.chdir(test_directory)
    paths = [SPECIAL_NAMES["a"], f"{SPECIAL_NAMES['b']}/a9-1.png"]
    table = tmp_path / "out.csv"
    run_cli("predict", model, *paths, "--csv", table)
    rows = list(csv.DictReader(table.open(encoding="utf-8-sig")))
    assert (rows[0]["label"], rows[2]["path"]) == ("'=HYPERLINK(1)", "'=HYPERLINK(1)/a9-1.png")
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]
    assert load_photo_model(model).evaluate(test_directory, labels=table)["accuracy"] == 100


def test_the_report_is_one_file_in_which_names_are_escaped(
    special_names_model, tmp_path, monkeypatch
):
    model, test_directory = special_names_model
    file = tmp_path / "report.html"
    load_photo_model(model).evaluate(test_directory, report=file)
    page = BeautifulSoup(file.read_bytes(), "html.parser")
    assert [image["src"][:23] for image in page("img")] == ["data:image/jpeg;base64,"] * 4
    assert not page(["script", "link", "a"])
    assert str(tmp_path) not in str(page)
    assert f"{SPECIAL_NAMES['a']} as {SPECIAL_NAMES['b']}: 2" in [
        title.text for title in page.svg("title")
    ]
    assert "33.3%" in page.text

    monkeypatch.setattr(report, "_MAX_MATRIX_CLASSES", 2)
    load_photo_model(model).evaluate(test_directory, report=file)
    assert "2 most confused of 3" in file.read_text("utf-8")


def test_a_file_name_that_is_not_utf8_works_in_every_command(run_cli, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    try:
        photos = write_photos(tmp_path / "photos", "ab", rename={"a": name, "b": "b"}.get)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    model = tmp_path / "model"
    create_photo_model(model, photos)
    test_directory = write_photos(tmp_path / "test", "b", 1, seed=9, rename=lambda _: name)
    assert run_cli("evaluate", model, test_directory, "--report", tmp_path / "page.html")[0] == 0
    assert run_cli("predict", model, photos, "--csv", tmp_path / "out.csv")[0] == 0
    assert "caf\\udce9" in run_cli("info", model)[1]
