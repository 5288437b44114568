"""Config files, sweeps, and the config that repeats a run."""

import json
import shutil
import tomllib

import pytest
from helpers import (
    QUICK_SETTINGS,
    SimulatedKill,
    make_dataset,
    read_directory_files,
    strip_timings,
    write_shards,
)

import everlearn
from everlearn import Progress, UserError
from everlearn.benchmark.config_file import RunConfig, merge_configs, read_config_file
from everlearn.benchmark.sweep import expand_sweep
from everlearn.benchmark.workers import Workers
from everlearn.config.recipes import RECIPES

DATA = make_dataset("abcd")
SETTINGS = QUICK_SETTINGS | {"epochs": 1}
SWEEP = """
backbone = "mini"
epochs = 1
memory = 20

[sweep]
method = ["wa", "icarl"]
icarl.distillation = [1, 3]
"later.lr" = [0.1, 0.05]
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), DATA)


def write_config(directory, text):
    path = directory / "study.toml"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return path


def read_model_hashes(output_directory, result):
    manifest_path = max((output_directory / result["model"]).glob("versions/*.json"))
    return json.loads(manifest_path.read_text())["files"]


class RunRecorder(Progress):
    """Records the runs that train, and stops before the one after `limit`."""

    def __init__(self, limit=None):
        self.limit = limit
        self.names = []

    def run_started(self, name, finished_tasks, tasks):
        if finished_tasks < tasks:
            if len(self.names) == self.limit:
                raise SimulatedKill
            self.names.append(name)


def test_a_sweep_is_crossed_resumed_and_reported(run_cli, data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_path = write_config(tmp_path, f"data = '{data_directory}'\n{SWEEP}")
    interrupted = RunRecorder(limit=3)
    with pytest.raises(SimulatedKill):
        everlearn.run(config=config_path, progress=interrupted)
    resumed = RunRecorder()
    results = everlearn.run(config=config_path, progress=resumed)
    assert interrupted.names + resumed.names == [
        "icarl.distillation=1,later.lr=0.1/wa-seed0",
        "icarl.distillation=1,later.lr=0.1/icarl-seed0",
        "icarl.distillation=1,later.lr=0.05/wa-seed0",
        "icarl.distillation=1,later.lr=0.05/icarl-seed0",
        "icarl.distillation=3,later.lr=0.1/icarl-seed0",
        "icarl.distillation=3,later.lr=0.05/icarl-seed0",
    ]
    output_directory = tmp_path / "runs/study"
    hashes = [read_model_hashes(output_directory, result) for result in results["runs"]]
    assert len(set(map(str, hashes))) == 6

    files = read_directory_files(output_directory)
    exit_code, table, stderr = run_cli("run", "--config", config_path)
    assert exit_code == 0
    assert "not comparable" not in stderr
    assert read_directory_files(output_directory) == files
    stdout = run_cli("report", output_directory, "--out", "table.md", "--json")[1]
    names = [group["name"] for group in json.loads(stdout)["groups"]]
    assert names[0] == "wa (later.lr=0.1)"
    assert names[-1] == "icarl (icarl.distillation=3.0, later.lr=0.05)"
    assert [name for name in names if name not in table] == []

    with pytest.raises(UserError, match="memory was 20 and is now 30"):
        everlearn.run(config=config_path, settings={"memory": 30})
    with pytest.raises(UserError, match="holds a sweep"):
        everlearn.run(DATA, output_directory)
    assert read_directory_files(output_directory) == files


def test_jobs_get_the_whole_sweep_and_a_diverged_point_spares_the_others(tmp_path, monkeypatch):
    batches = []
    execute_runs = Workers.execute_runs

    def record_batch(workers, runs, progress):
        batches.append(len(runs))
        return execute_runs(workers, runs, progress)

    monkeypatch.setattr(Workers, "execute_runs", record_batch)
    monkeypatch.setattr(Workers, "_uses_streams", True)
    sweep = {"icarl.distillation": [1e38, 1], "memory": [8, 12]}
    settings = {"backbone": "mini", "epochs": 1}
    results = everlearn.run(DATA, tmp_path, methods="icarl", settings=settings, sweep=sweep, jobs=2)
    assert batches == [4]
    assert [result["exemplars"] for result in results["runs"]] == [8, 12]
    assert [failure["run"] for failure in results["failed"]] == [
        "icarl.distillation=1e+38,memory=8/icarl-seed0",
        "icarl.distillation=1e+38,memory=12/icarl-seed0",
    ]


def test_a_method_runs_once_if_the_swept_setting_has_no_effect_on_it(tmp_path):
    sweep = {"method": ["wa", "lwf"], "memory": [4, 8]}
    settings = {"backbone": "mini", "epochs": 1}
    results = everlearn.run(DATA, tmp_path, settings=settings, sweep=sweep, tasks=1)["runs"]
    assert [(result["method"], result["exemplars"]) for result in results] == [
        ("wa", 4),
        ("lwf", 0),
        ("wa", 8),
    ]


def test_the_settings_of_an_add_on_apply_only_where_it_is_used():
    points = expand_sweep(RunConfig(sweep={"add": [[], ["dlc"]], "dlc.rank": [4, 8]}))
    assert [(point.name, point.settings) for point in points] == [
        ("add=none", {}),
        ("add=dlc,dlc.rank=4", {"dlc.rank": 4}),
        ("add=dlc,dlc.rank=8", {"dlc.rank": 8}),
    ]


def test_the_default_method_depends_on_the_recipe():
    settings = {"balanced.temperature": 2, "analytic.max_features": 8}
    config = RunConfig({}, settings, {"recipe": ["fast", "quick"]})
    points = [(point.options.method, point.settings) for point in expand_sweep(config)]
    assert points == [
        (["balanced"], {"balanced.temperature": 2}),
        (["analytic"], {"analytic.max_features": 8}),
    ]
    assert everlearn.Plan.make(recipe="quick").method_name == "analytic"
    assert everlearn.Plan.make("wa", recipe="quick").method_name == "wa"


def test_swept_paths_get_distinct_portable_directory_names():
    paths = ["../a/order.txt", "../b/order.txt", "C:\\x?.txt", "é" * 300]
    names = [point.name for point in expand_sweep(RunConfig(sweep={"class_order": paths}))]
    assert len(set(names)) == 4
    assert names[0].startswith("class_order=order.txt-")
    assert all(len(name) < 120 and set(name).isdisjoint("/\\:?é") for name in names)


def test_the_command_line_overrides_the_file(tmp_path):
    text = """
        method = ["wa", "icarl"]
        task-sizes = [3, 1]
        memory = 50
        validate = true
        [icarl]
        distillation = 2
        [set]
        first.epochs = 9
        later.lr = 0.5
        later.backbone_lr = "none"
        [sweep]
        seed = [0, 1]
        locked = [0, 0.5]
    """
    overrides = RunConfig(
        {"method": ["wa"], "inc": 2, "seed": [7], "validate": False},
        {"epochs": 1, "memory_per_class": 3},
    )
    assert merge_configs(read_config_file(write_config(tmp_path, text)), overrides) == RunConfig(
        overrides.options,
        overrides.settings | {"later.lr": 0.5, "later.backbone_lr": None},
        {"locked": [0, 0.5]},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methd = 'wa'", "Did you mean method?"),
        ("lr = 0.1", "first.lr or later.lr"),
        ("[later]\nlrr = 1", "Did you mean later.lr?"),
        ("[later]\ntasks = 1", "before the first table"),
        ("[sweeps]\nmemory = [10]", "Did you mean sweep?"),
        ("balanced.smothing = 0.2", "Did you mean balanced.smoothing?"),
        ("plugin = 'mine.py'", "only be given on the command line"),
        ("method = wa", "not valid TOML"),
        ("memory = [4, 8]", "put it under [sweep]"),
        ("inc = [1, 2]", "put it under [sweep]"),
        ("tasks = true", "tasks cannot be True"),
        ("order-seed = 1\norder_seed = 2", "given twice"),
        ("sweep = 1", "must be a table"),
        ("[sweep]\nmemroy = [10]", "Did you mean memory?"),
        ("[sweep]\nmemory = 10", "Give a list"),
        ("[sweep]\nmemory = []", "Give a list"),
        ("[sweep]\njobs = [1, 2]", "jobs cannot be swept"),
        ("memory = 10\n[sweep]\nmemory = [20]", "both given and swept"),
        ("[sweep]\nlater.lr = [0.1, -1]", "later.lr cannot be -1"),
        ("[sweep]\nmemory = [40, 3]", "too few"),
        ("[sweep]\ninc = [2, 5]", "the data has 4 classes"),
        ("[sweep]\nquality = [50, 60]", "quality has no effect"),
    ],
)
def test_an_invalid_file_is_refused_before_any_run(
    run_cli, data_directory, tmp_path, text, message
):
    config_path = write_config(tmp_path, text)
    command = ["run", data_directory, "--config", config_path, "--out", tmp_path / "out"]
    exit_code, _, stderr = run_cli(*command, "--backbone", "mini")
    assert exit_code == 2
    assert message in stderr
    assert not (tmp_path / "out").exists()


def test_data_is_required(run_cli):
    exit_code, _, stderr = run_cli("run")
    assert exit_code == 2
    assert "No data is given" in stderr


def test_a_sweep_does_not_replace_other_results(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="not a sweep's"):
        everlearn.run(DATA, tmp_path, sweep={"memory": [8, 12]})
    assert read_directory_files(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_the_written_config_repeats_a_run_bit_for_bit(
    run_cli, data_directory, tmp_path, monkeypatch
):
    shutil.copytree(data_directory, tmp_path / 'the "data"')
    (tmp_path / "order.txt").write_text("3 0 2 1")
    monkeypatch.chdir(tmp_path)
    command = ["run", 'the "data"', "--out", "first", "--class-order", "order.txt", "--seed", 3]
    command += ["--method", "lwf", "--method", "icarl", "--add", "exits", "--backbone", "mini"]
    command += ["--epochs", 2, "--memory", "20kB", "--set", "icarl.distillation=2"]
    command += ["--set", "held_out=0.2", "--set", "later.backbone_lr=none", "--json"]
    expected_results = json.loads(run_cli(*command)[1])["runs"]

    # Neither the working directory, the order file nor the recipe's values are needed again.
    (tmp_path / "order.txt").unlink()
    monkeypatch.chdir(data_directory)
    monkeypatch.setitem(RECIPES, "fast", RECIPES["fast"] | {"first.lr": 0.01})
    for expected in expected_results:
        config_path = (tmp_path / "first" / expected["model"]).with_name("config.toml")
        output_directory = tmp_path / expected["method"]
        stdout = run_cli("run", "--config", config_path, "--out", output_directory, "--json")[1]
        (actual,) = json.loads(stdout)["runs"]
        assert actual | {"seconds": 0} == expected | {"seconds": 0}
        assert read_model_hashes(output_directory, actual) == read_model_hashes(
            tmp_path / "first", expected
        )


def test_a_written_config_takes_data_in_memory_and_overrides(tmp_path):
    expected = everlearn.run(DATA, tmp_path / "first", settings=SETTINGS, tasks=1)
    config_path = tmp_path / "first/balanced-seed0/config.toml"
    assert "data" not in tomllib.loads(config_path.read_text())
    actual = everlearn.run(DATA, tmp_path / "second", config=config_path)
    assert strip_timings(actual) == strip_timings(expected)

    with pytest.warns(UserWarning, match="The data differs"):
        (result,) = everlearn.run(
            make_dataset("abce"), tmp_path / "wa", config=config_path, methods="wa", seeds=[1]
        )["runs"]
    assert (result["method"], result["seed"], result["exemplars"]) == ("wa", 1, 60)
