"""One run on several processes, and several runs as jobs."""

import json
import os
import subprocess
import sys

import pytest
import torch
import two_processes
from helpers import (
    QUICK_SETTINGS,
    assert_tensors_equal,
    get_state_tensors,
    make_dataset,
    strip_timings,
    write_shards,
)

from everlearn import Learner, Progress, UserError, registry, run
from everlearn.benchmark.workers import Workers

OPTIONS = {"settings": QUICK_SETTINGS, "inc": 2, "device": "cpu", "precision": "float32"}
TINY = ["--backbone", "mini", "--epochs", 1, "--memory", 40, "--inc", 2]


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    done = subprocess.run(
        [*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.usefixtures("shallow_backbone")
def test_two_processes_agree_with_each_other_and_with_one(tmp_path, monkeypatch):
    entry = registry.RegistryEntry("", two_processes.plain)
    monkeypatch.setitem(registry.REGISTRY["backbones"], "plain", entry)
    run_torchrun(two_processes.__file__, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for case, state in first.items():
        assert_tensors_equal(state, second[case])
        (model,) = (tmp_path / case).glob("*/model")
        assert_tensors_equal(state, get_state_tensors(Learner.load(model, device="cpu").state))
    assert_tensors_equal(first["resumed"], first["add-ons"])

    for case in ("exact", "frozen"):  # the weights, the herded images and the solved heads
        alone = two_processes.get_final_state(tmp_path / f"one-{case}", *two_processes.CASES[case])
        torch.testing.assert_close(first[case], alone, rtol=1e-3, atol=1e-3)


def test_only_the_main_process_prints_under_torchrun(tmp_path):
    data = write_shards(tmp_path / "data", make_dataset("abcd"))
    command = ["run", data, "--out", tmp_path / "out", "--device", "cpu", "--json", *TINY]
    done = run_torchrun("-m", "--", "everlearn", *command)
    (result,) = json.loads(done.stdout)["runs"]
    assert result["environment"]["processes"] == 2
    assert done.stderr.count("task 2/2") == done.stderr.count("Results are in") == 1


class JobRecorder(Progress):
    def __init__(self):
        self.running = self.most = self.started = 0

    def job_changed(self, name, status):
        self.started += status.startswith("started")
        self.running += 1 if status.startswith("started") else -1
        self.most = max(self.most, self.running)


def test_jobs_give_the_same_results_and_skip_what_is_done(tmp_path):
    options, jobs = OPTIONS | {"seeds": [0, 1, 2]}, JobRecorder()
    here = run(make_dataset("abcd"), tmp_path / "here", **options)
    for _ in range(2):
        spread = run(make_dataset("abcd"), tmp_path / "jobs", jobs=2, progress=jobs, **options)
        assert strip_timings(spread) == strip_timings(here)
        assert (jobs.started, jobs.most) == (3, 2)


PLUGIN = """
from everlearn import register
from everlearn.core import Edit
from everlearn.methods.replay import Replay

@register("methods", "mine")
class Mine(Replay):
    pass

@register("methods", "crashing")
class Crashing(Replay):
    def stages(self, task):
        return [*super().stages(task), Edit("crash", "fit", lambda context: 1 / 0)]
"""


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, "methods", dict(registry.REGISTRY["methods"]))


def test_a_job_knows_plugins_and_its_crash_spares_the_others(tmp_path, run_cli, isolated_registry):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    data = write_shards(tmp_path / "data", make_dataset("abcd"))
    status, out, err = run_cli(
        *["--plugin", plugin, "run", data, "--out", tmp_path / "out", "--json", *TINY],
        *["--method", "crashing", "--method", "mine", "--device", "cpu,cpu"],
    )
    assert status == 2
    assert [result["method"] for result in json.loads(out)["runs"]] == ["mine"]
    (log,) = (tmp_path / "out" / "crashing-seed0" / "jobs").glob("*.err")
    assert str(log) in err
    assert "ZeroDivisionError" in log.read_text()


SBATCH = """#!/bin/sh
cp "$1" "$(dirname "$0")/submitted"
SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 bash "$1" > /dev/null 2>&1 &
echo "Submitted batch job 7"
"""
SRUN = """#!/bin/sh
while [ "$1" != "$PYTHON" ]; do shift; done
exec "$@"
"""


def test_slurm_gets_the_options_and_the_run_comes_back(tmp_path, run_cli, monkeypatch):
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHON", sys.executable)
    data = write_shards(tmp_path / "data", make_dataset("abcd"))
    command = ["run", data, "--out", tmp_path / "out", "--json", *TINY]
    status, out, _ = run_cli(*command, "--slurm", "partition=gpu", "--slurm", "time=30")
    assert status == 0
    assert len(json.loads(out)["runs"]) == 1
    lines = (tmp_path / "submitted").read_text().splitlines()
    assert [line for line in lines if "--time" in line] == ["#SBATCH --time=30"]
    assert "#SBATCH --partition=gpu" in lines


def test_slurm_that_is_absent_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="can run sbatch"):
        run(make_dataset(), tmp_path / "out", slurm={"partition": "gpu"}, **OPTIONS)
    assert not (tmp_path / "out" / "results.json").exists()


def test_jobs_are_distributed_over_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert Workers("auto", 4, None)._devices == ["cuda:0", "cuda:1"]
    with pytest.raises(UserError, match="'cuda:2' is not available"):
        Workers("cuda:0,cuda:2", None, None)


def test_torchrun_and_jobs_exclude_each_other(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    with pytest.raises(UserError, match="one or the other"):
        Workers("cpu", 2, None)
