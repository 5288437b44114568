"""everlearn beside PyCIL and Avalanche, on the same images and the same schedule."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from timing import StageTimer, measure_median_seconds, time_call

import everlearn
from everlearn.benchmark.protocol import split_classes

BENCHMARK_DIRECTORY = Path(__file__).parent
PUBLISHED_IMAGES = 200 * 5000, 9 * 170 * 7000  # WA's first task, and its nine later ones


class PeerComparison:
    """Some tasks of the data set, as a file for the peers and as a Dataset for us."""

    def __init__(self, context, tasks, classes, per_class):
        self.bench = context
        data = context.dataset
        names = split_classes(data.train.classes, None, tasks * classes, 1993)[0]
        self.data = everlearn.Dataset(
            data.train.select(names).limit_per_class(per_class), data.test.select(names)
        )
        order = [name for task in split_classes(names, None, classes, 1993) for name in task]
        self.classes = classes
        self.arrays = context.create_path().with_suffix(".npz")
        self.test = self.data.test.select(order)
        parts = {"train": self.data.train.select(order), "test": self.test}
        np.savez(
            self.arrays,
            **{f"{name}_data": part.pixels for name, part in parts.items()},
            **{f"{name}_targets": part.labels for name, part in parts.items()},
        )

    def create_job(self, method, epochs, memory, seed=0, **overrides):
        return {
            "method": method,
            "epochs": epochs,
            "milestones": sorted({max(1, round(share * epochs)) for share in (0.6, 0.8)}),
            "memory": memory,
            "seed": seed,
            "classes": self.classes,
            "arrays": str(self.arrays),
            "device": str(self.bench.device.torch_device),
            "workers": 0,
            "herding_workers": 0,
        } | overrides

    def run_peer(self, peer, jobs):
        """In a process of its own, which our malloc settings do not reach."""
        file = self.bench.create_path()
        options = self.bench.options
        file.write_text(json.dumps(jobs))
        command = {
            "PyCIL": [sys.executable, BENCHMARK_DIRECTORY / "drive_pycil.py", file, options.pycil],
            "Avalanche": [options.avalanche, BENCHMARK_DIRECTORY / "drive_avalanche.py", file],
        }[peer]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{peer} failed:\n{process.stderr[-2000:]}")
        return json.loads(file.read_text())

    def run_everlearn(self, job, overrides=None, **options):
        milestone_fractions = [milestone / job["epochs"] for milestone in job["milestones"]]
        settings = {"epochs": job["epochs"], "memory": job["memory"]}
        settings |= {
            "first.milestones": milestone_fractions,
            "later.milestones": milestone_fractions,
        }
        options |= {"methods": [job["method"]], "recipe": "paper", "seeds": [job["seed"]]}
        options |= {
            "inc": self.classes,
            "settings": settings | (overrides or {}),
            "progress": (timer := StageTimer()),
        }
        elapsed_seconds, results = time_call(self.bench.run, self.data, **options)
        times = {
            "seconds": elapsed_seconds,
            "training": timer.get_seconds_by_task(),
            "herding": timer.get_seconds_by_task("herd"),
        }
        return results["runs"][0] | times


def measure_matrix_flops(device):
    """FLOP/s of a large product, by the BLAS or as a 1x1 convolution, whichever is faster."""
    a = torch.randn(*[2048 if device.torch_device.type == "cpu" else 8192] * 2).to(
        device.torch_device, device.dtype
    )
    maps = a.view(1, 32, -1, len(a)).permute(0, 3, 1, 2)
    filters = a[..., None, None]
    products = {"blas": lambda: a @ a, "conv": lambda: torch.conv2d(maps, filters)}
    jobs = {name: lambda f=f: float(f()[0, 0].sum()) for name, f in products.items()}
    return 2 * len(a) ** 3 / min(measure_median_seconds(jobs, rounds=9).values())


def find_best_worker_counts(context, peer):
    """For training, and for herding, from a trial of one epoch."""
    counts = [n for n in (0, 1, 2, 4, 8, 16) if n <= os.cpu_count()]
    trial = PeerComparison(context, 1, 10, context.options.images // 2)
    jobs = [trial.create_job("wa", 1, 200, workers=n, herding_workers=n) for n in counts]
    warm_up = PeerComparison(context, 1, 10, 26).create_job("wa", 1, 10)
    results = dict(zip(counts, trial.run_peer(peer, [warm_up, *jobs])[1:], strict=True))
    keys = {"workers": "training", "herding_workers": "herding"}
    return {key: min(counts, key=lambda n: results[n][part]) for key, part in keys.items()}


def benchmark_peers(context):
    """WA on ResNet-32: two tasks of five epochs, with herding and scoring."""
    options = context.options
    comparison = PeerComparison(context, 2, 10, context.options.images)
    job = comparison.create_job("wa", 5, 4 * options.images)
    rate = measure_matrix_flops(context.device)
    images = [5 * 10 * options.images, 5 * 14 * options.images]
    results = {"everlearn": (ours := comparison.run_everlearn(job))}
    for peer in ["PyCIL"] * bool(options.pycil) + ["Avalanche"] * bool(options.avalanche):
        workers = find_best_worker_counts(context, peer)
        print(f"{peer} at its best: {workers}")
        (results[peer],) = comparison.run_peer(peer, [job | workers])
    for name, result in results.items():
        speeds = [f"{n / s:.0f}" for n, s in zip(images, result["training"], strict=True)]
        ratios = {
            "whole run": result["seconds"] / ours["seconds"],
            **{part: sum(result[part]) / sum(ours[part]) for part in ("training", "herding")},
        }
        print(
            f"{name}: {result['seconds']:.0f} s, {' then '.join(speeds)} images/s, herding "
            f"{sum(result['herding']):.1f} s, last {result['accuracy'][-1]:.1f}; against ours: "
            + ", ".join(f"{part} {ratio:.2f}x" for part, ratio in ratios.items())
        )
    flops = 2 * ours["macs"] * (3 * images[0] + 4 * images[1])  # backward twice, the teacher once
    print(f"our steps reach {flops / sum(ours['training']) / rate:.0%} of {rate / 1e9:.0f} GFLOP/s")
    if pycil := results.get("PyCIL"):
        parts = zip(PUBLISHED_IMAGES, pycil["training"], images, strict=True)
        context.pycil_schedule = sum(
            whole * elapsed_seconds / short for whole, elapsed_seconds, short in parts
        )
        print(f"PyCIL's published WA schedule, at those rates: {context.pycil_schedule:.0f} s")


def time_run_command(context, *arguments):
    """Return the seconds and the first result of `everlearn run` in a new process."""
    command = [sys.executable, "-m", "everlearn", "run", context.options.data, *context.flags]
    command += ["--json", "--out", context.create_path(), *arguments]
    elapsed_seconds, output = time_call(subprocess.check_output, command, stderr=subprocess.DEVNULL)
    return elapsed_seconds, json.loads(output)["runs"][0]


def benchmark_recipe(recipe, seed_count, context):
    """`recipe` on the whole data set, through the command line, with one process for each seed."""
    rows = []
    for seed in range(seed_count):
        elapsed_seconds, result = time_run_command(context, f"--recipe={recipe}", f"--seed={seed}")
        rows.append((result["average"], result["last"], elapsed_seconds))
        print("seed {}: {:.2f} / {:.2f} in {:.0f} s".format(seed, *rows[-1]))
    average, last, elapsed_seconds = np.mean(rows, axis=0)
    print(f"{recipe}: {average:.2f} / {last:.2f} in {elapsed_seconds:.0f} s")
    if context.pycil_schedule:
        print(f"that is 1/{context.pycil_schedule / elapsed_seconds:.0f} of PyCIL's WA schedule")
