"""The commands and usage errors that import no torch."""

import json
import subprocess
import sys

from helpers import write_photos

from everlearn import PhotoModel, rename_class
from everlearn.benchmark.published import STUDIES
from everlearn.storage import ModelStore

PROGRAM = """
import contextlib, io, json, sys
from everlearn.cli.app import main

for command in sys.argv[1:]:
    sys.argv = ["everlearn", *command.split()]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as exit_request:
            outcome = [exit_request.code, stderr.getvalue(), "torch" in sys.modules]
    print("RESULT", json.dumps(outcome))
"""
CAUSES_BY_COMMAND = {
    "run digits --method wq": "Unknown method 'wq'",
    "run digits --add exit": "Did you mean exits?",
    "run digits --recipe slow": "Unknown recipe",
    "run digits --set later.lrr=1": "Did you mean later.lr?",
    "run digits --set rank=1": "as dlc.rank",
    "run digits --set dlc.rank=1": "Add --add dlc",
    "run digits --set later.lr=fast": "later.lr cannot be 'fast'",
    "run digits --set exemplars=best": "Unknown selector",
    "run digits --precision half": "Unknown precision",
    "run digits --budget 12": "is not a size",
    "run digits --inc 2 --task-sizes 5,5": "task_sizes",
    "run digits --class-order missing.txt": "does not exist",
    "run missing": "does not exist",
    "reproduce": "--list shows the names",
    "reproduce --list --row wa": "--row has no effect",
    "reproduce dlc-table99": "Unknown table",
    "reproduce dlc-table1 --data cifar100=missing": "does not exist",
    "learn new photos --method wq": "Unknown method",
    "learn new photos --memory lots": "memory cannot be 'lots'",
    "learn new missing": "does not exist",
    "learn model photos --labels missing.csv": "does not exist",
    "learn model photos --check-labels a.csv": "has no effect",
    "learn model photos --max-drop -1": "--max-drop is -1",
    "predict missing photos": "holds no model",
    "predict model missing": "does not exist",
    "predict model photos --csv out.jpg": "not the name of a .csv file",
    "evaluate model missing": "does not exist",
    "calibrate model missing": "does not exist",
    "export model out": "not the name of a .onnx file",
    "forget model missing": "does not exist",
    "audit missing": "holds no model",
    "photos missing": "holds no model",
    "import new missing.pt --photos photos": "does not exist",
    "rebuild model photos --backbone mini --out new --add exit": "Did you mean exits?",
    "classes rename model a b": "There is a class 'b' already",
    "classes merge model a z --into b": "Unknown class 'z'",
    "classes retire model a b c": "every class",
}
SUCCEEDING_COMMANDS = [
    "reproduce --list",
    "reproduce dlc-table1 --list",
    "classes rename model a x",
]


def test_usage_errors_listings_and_renaming_import_no_torch(model, tmp_path):
    write_photos(tmp_path / "photos", "d", 1)
    commands = [*CAUSES_BY_COMMAND, *SUCCEEDING_COMMANDS]
    stdout = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *commands], cwd=tmp_path, text=True
    )
    lines = [line for line in stdout.splitlines() if line.startswith("RESULT ")]
    for command, line in zip(commands, lines, strict=True):
        exit_code, stderr, has_torch = json.loads(line.removeprefix("RESULT "))
        assert not has_torch, command
        assert exit_code == (2 if command in CAUSES_BY_COMMAND else 0), command
        assert CAUSES_BY_COMMAND.get(command, "") in stderr, command
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "photos"]
    assert PhotoModel(model).classes == ("x", "b", "c")


def test_renaming_in_the_manifest_equals_renaming_the_loaded_model(model):
    store = ModelStore(model)
    assert rename_class(model, "a", "x") == {"version": 2, "classes": ["x", "b", "c"]}
    store.switch_version(1)
    PhotoModel(model).rename("a", "x")
    actual, expected = (store.read_manifest(version) for version in (2, 3))
    assert actual.keys() == expected.keys()
    assert actual["files"] == store.read_manifest(1)["files"]
    for key in expected.keys() - {"saved", "sha256", "files"}:
        assert actual[key] == expected[key], key


def test_reproduce_lists_the_studies(run_cli):
    studies = json.loads(run_cli("reproduce", "--list", "--json")[1])["studies"]
    assert [study["name"] for study in studies] == list(STUDIES)
