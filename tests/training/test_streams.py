"""Runs that share a device in threads give the results that they give alone."""

import threading
from concurrent.futures import CancelledError
from functools import partial

import pytest
import torch
from helpers import (
    QUICK_SETTINGS,
    TASKS,
    assert_tensors_equal,
    get_state_tensors,
    make_dataset,
    make_learner,
    train_tasks,
)

from everlearn import run
from everlearn.benchmark.workers import Workers
from everlearn.runtime.device import Device
from everlearn.training.streams import run_concurrently, wait_for_event

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_gpu)]


def train_with_seed(seed, device):
    learner = make_learner("wa", ["dlc"], {"seed": seed, "epochs": 3}, device=device)
    return seed, get_state_tensors(train_tasks(learner, TASKS[:2]).state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("shallow_backbone")
def test_concurrent_runs_equal_sequential_runs_bit_for_bit(device):
    functions = [partial(train_with_seed, seed, device) for seed in range(3)]
    caller_state = torch.get_rng_state()
    concurrent = dict(run_concurrently(functions, Device.resolve(device), stream_count=2))
    assert torch.equal(torch.get_rng_state(), caller_state)
    for function in functions:
        seed, expected = function()
        assert_tensors_equal(concurrent[seed], expected)


def test_interleaved_functions_keep_their_own_random_sequence():
    draw_counts = [0, 0]

    def draw_numbers(seed):
        torch.manual_seed(seed)
        numbers = []
        for _ in range(3):
            numbers.append(torch.rand(1))
            draw_counts[seed] += 1
            while draw_counts[1 - seed] < draw_counts[seed]:
                wait_for_event(None)
        return seed, torch.cat(numbers)

    functions = [partial(draw_numbers, seed) for seed in (0, 1)]
    for seed, numbers in run_concurrently(functions, Device.resolve("cpu"), stream_count=2):
        assert torch.equal(numbers, torch.rand(3, generator=torch.Generator().manual_seed(seed)))


def test_an_exception_cancels_the_other_functions():
    started = threading.Event()
    cancelled = threading.Event()

    def loop_until_cancelled():
        started.set()
        try:
            while True:
                wait_for_event(None)
        except CancelledError:
            cancelled.set()

    def raise_error():
        while not started.is_set():
            wait_for_event(None)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(run_concurrently([loop_until_cancelled, raise_error], Device.resolve("cpu"), 2))
    assert cancelled.is_set()


@pytest.mark.parametrize("device", DEVICES)
def test_jobs_on_streams_write_the_results_of_sequential_runs(device, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERLEARN_CUDA_STREAMS", "1")
    if device == "cpu":
        monkeypatch.setattr(Workers, "_uses_streams", True)
    options = {"seeds": [0, 1], "settings": QUICK_SETTINGS, "device": device, "tasks": 2}
    sequential = run(make_dataset(), tmp_path / "sequential", **options)
    concurrent = run(make_dataset(), tmp_path / "concurrent", jobs=2, **options)
    assert not list(tmp_path.glob("concurrent/*/jobs"))
    for expected, actual in zip(sequential["runs"], concurrent["runs"], strict=True):
        assert actual | {"seconds": 0} == expected | {"seconds": 0}
