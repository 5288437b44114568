"""What test_parallel.py runs, alone and under torchrun. Each process saves its own states."""

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import describe_shallow_network, get_quick_settings, get_state_tensors, make_dataset
from torch import nn

import everlearn
from everlearn.nn.backbones.layouts import LAYOUTS
from everlearn.training import loop, stages

NO_AUGMENTATION = {
    "augment.shift": 0,
    "augment.flip": False,
    "augment.brightness": 0,
    "augment.contrast": 0,
}
# Without BatchNorm and augmentation, the halves of an even batch add up to the whole.
EXACT = NO_AUGMENTATION | {
    "backbone": "plain",
    "memory": 36,
    "first.batch_size": 12,
    "later.batch_size": 12,
}
EXACT |= {"first.filter_lr": 0, "later.filter_lr": 0}
CASES = {
    "exact": ("wa", [], EXACT),
    "frozen": ("frozen", ["exits"], {}),
    "add-ons": ("bic", ["dlc", "exits"], {}),
    "mkd": ("mkd", [], {}),
    "tagfex": ("tagfex", [], {}),
    "ewc": ("ewc", [], {}),
}


def plain():
    return [nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3, 2)]


def get_final_state(out, method, addons, settings):
    states, commit = [], everlearn.Learner._commit_state

    def record_commit(learner, state, *arguments, **options):
        states.append(get_state_tensors(state))
        commit(learner, state, *arguments, **options)

    options = {"methods": [method], "addons": addons, "recipe": "fast", "inc": 2, "analyse": True}
    options |= {"settings": get_quick_settings(method) | settings}
    options |= {"device": "cpu", "precision": "float32"}
    with patch.object(everlearn.Learner, "_commit_state", record_commit), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everlearn.run(make_dataset("abcd"), out, **options)
    return states[-1]


def get_resumed_state(out):
    """The "add-ons" case, stopped after the first epoch of its second task."""
    run_epoch = loop.Trainer._run_epoch

    def interrupt_epoch(trainer, epoch, *arguments):
        if (trainer.task.index, epoch) == (1, 1):
            raise KeyboardInterrupt
        run_epoch(trainer, epoch, *arguments)

    with (
        patch.object(loop.Trainer, "_run_epoch", interrupt_epoch),
        patch.object(stages, "CHECKPOINT_SECONDS", 0),
        suppress(KeyboardInterrupt),
    ):
        get_final_state(out, *CASES["add-ons"])
    torch.distributed.barrier()
    assert [*out.rglob("unfinished.safetensors")]
    return get_final_state(out, *CASES["add-ons"])


if __name__ == "__main__":
    everlearn.register("backbones", "plain")(plain)
    LAYOUTS["mini"] = describe_shallow_network
    directory = Path(sys.argv[1])
    states = {name: get_final_state(directory / name, *case) for name, case in CASES.items()}
    states["resumed"] = get_resumed_state(directory / "resumed")
    torch.save(states, directory / f"rank{os.environ['RANK']}.pt")
