"""The commands run and list, and --help."""

import json
import os
import subprocess
import sys
import time

import pytest
from helpers import QUICK_SETTINGS, make_dataset, strip_timings, write_photos, write_shards
from typer.main import get_command

from everlearn.cli.app import app

SETTING_OPTIONS = [
    argument for key, value in QUICK_SETTINGS.items() for argument in ("--set", f"{key}={value}")
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), make_dataset())


@pytest.mark.parametrize(
    "arguments",
    [
        ["reproduce", "dlc-table1", "--list"],
        ["--help"],
        ["learn", "--help"],
        ["list"],
        ["--version"],
    ],
)
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "everlearn", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout
    assert "typer" in imported
    assert "torch" not in imported


def iterate_command_paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iterate_command_paths(subcommand, (*path, name))


def test_help_shows_defaults_and_no_flag_types(run_cli):
    help_texts = {
        path: run_cli(*path, "--help")[1] for path in iterate_command_paths(get_command(app))
    }
    assert ("classes", "merge") in help_texts
    assert [path for path, text in help_texts.items() if "<bool>" in text] == []
    for default in ("(balanced;", "(1993)]", "(auto)]"):
        assert default in help_texts["run",]


def test_list_shows_every_name(run_cli):
    exit_code, stdout, _ = run_cli("list", "--json")
    names = json.loads(stdout)
    assert exit_code == 0
    assert {"balanced", "finetune", "replay", "icarl", "wa"} <= set(names["methods"])
    assert (names["addons"], names["recipes"]) == (
        ["dlc", "drift", "exits", "inter-intra"],
        ["fast", "quick", "best", "locked", "pretrained", "paper"],
    )


def test_results_go_to_stdout_and_progress_to_stderr(run_cli, data, tmp_path):
    arguments = ["run", data, "--out", tmp_path, "--add", "dlc", "--add", "exits", *SETTING_OPTIONS]
    exit_code, stdout, stderr = run_cli(*arguments, "--seed", 0, "--seed", 1, "--json")
    results = json.loads(stdout)
    assert exit_code == 0
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert "task 3/3" in stderr

    _, table, _ = run_cli(*arguments)
    mean = sum(run["average"] for run in results["runs"]) / 2
    assert table.splitlines()[1].split()[:3] == ["balanced+dlc+exits", f"{mean:.2f}", "+-"]
    assert "without DLC" in table


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--base 7", "the data has 6 classes"),
        ("--inc 0", "--inc 0 is impossible"),
        ("--base 5 --inc 2", "leaves 1 of the 6"),
        ("--tasks 4", "has 3 tasks"),
        ("--order-seed -1", "seed is -1"),
        ("--seed -1", "seed cannot be -1"),
        ("--memory 5", "too few for one of each of 6"),
        ("--memory 6M", "such as 6MB"),
        ("--method iCARL", "Did you mean icarl?"),
        ("--method wa --method nothing", "Unknown method 'nothing'"),
        ("--add exit", "Did you mean exits?"),
        ("--recipe slow", "Choose from fast, quick, best, locked, pretrained, paper"),
        ("--backbone restnet32", "Did you mean resnet32?"),
        ("--device cuda:99", "'cuda:99' is not available"),
        ("--precision half", "Unknown precision"),
        ("--method finetune --add dlc", "finetune keeps none"),
        ("--set later.lrr=1", "Did you mean later.lr?"),
        ("--set lr=1", "first.lr or later.lr"),
        ("--set later.lr=fast", "later.lr cannot be 'fast'"),
        ("--set later.lr=nan", "later.lr cannot be 'nan'"),
        ("--set later.lr", "KEY=VALUE"),
        ("--set seed=1", "Use --seed"),
        ("--set dlc.rank=4", "Add --add dlc"),
        ("--add dlc --set dlc.plugins=99", "dlc.plugins is 99"),
        ("--memory 10 --set memory=20", "both 10 and 20"),
    ],
)
def test_invalid_input_exits_2_with_its_cause_and_writes_nothing(
    run_cli, data, tmp_path, arguments, cause
):
    exit_code, stdout, stderr = run_cli("run", data, "--out", tmp_path / "out", *arguments.split())
    assert (exit_code, stdout) == (2, "")
    assert cause in stderr
    assert len(stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_invalid_paths_exit_2(run_cli, data, tmp_path):
    (tmp_path / "file").touch()
    for source, output_directory, cause in (
        (tmp_path / "nowhere", tmp_path / "out", "does not exist"),
        (tmp_path, tmp_path / "out", "with data that everlearn reads"),
        (data, tmp_path / "file" / "out", "is a file"),
    ):
        exit_code, _, stderr = run_cli("run", source, "--out", output_directory)
        assert exit_code == 2
        assert cause in stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_killed_process_resumes_to_the_same_result(run_cli, data, tmp_path):
    program = (
        "from everlearn.training import stages; stages.CHECKPOINT_SECONDS = 0;"
        "from everlearn.cli.app import main; main()"
    )
    arguments = ["run", data, "--add", "dlc", "--add", "exits", "--json", "--tasks", "2"]
    arguments += ["--add", "drift", "--set", "drift.max_features=128"]
    arguments += [*SETTING_OPTIONS, "--set", "later.epochs=10", "--out"]
    run_name = "balanced+dlc+drift+exits-seed0"
    model = tmp_path / "killed" / run_name / "model"
    command = [sys.executable, "-c", program, *arguments, tmp_path / "killed"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not (
            (model / "versions/0001.json").exists()
            and len(json.loads((model.parent / "run.json").read_text())["scores"]) == 1
            and (model / "unfinished.safetensors").exists()
        ):
            time.sleep(0.002)
        process.kill()
    assert (model / "unfinished.safetensors").exists()
    assert not (tmp_path / "killed" / "results.json").exists()

    outcomes = []
    for output_directory in (tmp_path / "killed", tmp_path / "uninterrupted"):
        results = json.loads(run_cli(*arguments, output_directory)[1])
        manifest_path = output_directory / run_name / "model/versions/0002.json"
        log = (output_directory / run_name / "log.jsonl").read_text()
        file_hashes = json.loads(manifest_path.read_text())["files"]
        outcomes.append((strip_timings(results), file_hashes, log))
    assert outcomes[0] == outcomes[1]


def test_a_failed_run_is_shown_and_the_others_continue(run_cli, data, tmp_path):
    arguments = ["--method", "icarl", "--method", "wa", "--set", "icarl.distillation=1e38"]
    exit_code, stdout, stderr = run_cli(
        "run", data, "--out", tmp_path, *arguments, *SETTING_OPTIONS
    )
    assert exit_code == 2
    assert [line.split()[0] for line in stdout.splitlines()] == ["run", "wa", "icarl-seed0"]
    assert "icarl-seed0 failed. Training diverged" in stderr


def test_a_task_that_was_not_learned_is_flagged(run_cli, data, tmp_path):
    arguments = ["--set", "later.lr=1e-9", "--set", "later.filter_lr=0", "--set", "first.epochs=8"]
    _, stdout, stderr = run_cli(
        "run", data, "--out", tmp_path, "--json", *arguments, *SETTING_OPTIONS
    )
    (result,) = json.loads(stdout)["runs"]
    assert result["collapsed"]
    assert 1 not in result["collapsed"]
    assert "below the collapse threshold" in stderr


def test_class_directories_are_a_benchmark_without_their_shared_photos(run_cli, tmp_path):
    write_photos(tmp_path / "train", "abcd", 3)
    write_photos(write_photos(tmp_path / "val", "abcd", 1, seed=9), "a", 1)
    arguments = ["--method", "frozen", "--recipe", "fast", "--json"]
    arguments += ["--backbone", "mini", "--set", "pretrained=false"]
    exit_code, stdout, stderr = run_cli("run", tmp_path, "--out", tmp_path / "out", *arguments)
    assert (exit_code, json.loads(stdout)["runs"][0]["accuracy"]) == (0, [100, 100])
    assert "training photo too" in stderr
