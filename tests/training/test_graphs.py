"""Every method's step can be recorded once and replayed, as a CUDA graph does."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    TASKS,
    assert_tensors_equal,
    get_state_tensors,
    get_vit_settings,
    make_images,
    make_learner,
    train_tasks,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from everlearn.methods.expansion.foster import BoostingLoss
from everlearn.registry import REGISTRY
from everlearn.runtime.device import Device
from everlearn.training import cuda_graphs
from everlearn.training.objective import move_loss_to_device

aten = torch.ops.aten
HOST_TRAFFIC = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.lift_fresh}


class Tape(TorchDispatchMode):
    """A graph on a CPU: the same operations on the same memory, with no Python between them."""

    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op.overloadpacket not in HOST_TRAFFIC
        result = op(*arguments, **options or {})
        if op.namespace == "aten" and not (op.is_view or torch.Tag.inplace_view in op.tags):
            self.steps.append((partial(op, *arguments, **options or {}), result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for step, recorded_result in (
            self.steps if self.replays > 1 else ()
        ):  # recording has run it once
            for old, new in zip(tree_leaves(recorded_result), tree_leaves(step()), strict=True):
                if old is not None and old is not new:
                    old.data.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    created_tapes = []

    class Recorder:
        def __init__(self, device):
            pass

        def warm_up(self, step):
            step()

        def record(self, step):
            with Tape() as tape:
                step()
            created_tapes.append(tape)
            return tape.replay

    monkeypatch.setattr(cuda_graphs, "GraphRecorder", Recorder)
    return created_tapes


def train_two_tasks(method, addons, settings, replayed, **hardware):
    learner = make_learner(method, addons, {"epochs": 3} | settings, **hardware)
    learner.device = replace(learner.device, use_cuda_graphs=replayed)
    return train_tasks(learner, TASKS[:2])


GRADIENT_FREE_METHODS = ("frozen", "simplecil", "fecam")
CASES = [
    (name, [], get_vit_settings(name))
    for name in REGISTRY["methods"]
    if name not in GRADIENT_FREE_METHODS
]
CASES += [
    ("balanced", ["dlc", "exits"], {"exits.progressive": True, "later.cutmix_every": 2}),
    ("icarl", ["inter-intra", "exits"], {"exits.heads": "published", "later.optimiser": "adamw"}),
    ("icarl", [], {"icarl.sigmoid": True, "later.max_grad_norm": 1, "augment.resized_crop": True}),
    ("lwf", [], {"lwf.freeze_old_heads": True, "lwf.taskwise": True}),
]


@pytest.mark.parametrize(("method", "addons", "settings"), CASES)
@pytest.mark.usefixtures("shallow_backbone")
def test_replayed_steps_equal_eager_ones(method, addons, settings, tapes):
    eager, replayed = (
        train_two_tasks(method, addons, settings, use_graphs).state for use_graphs in (False, True)
    )
    assert max(tape.replays for tape in tapes) > 3
    assert_tensors_equal(get_state_tensors(eager), get_state_tensors(replayed))


def test_a_terms_tensors_go_to_the_device():
    placed = move_loss_to_device(
        BoostingLoss(torch.ones(3)), Device(torch.device("meta"), torch.float32)
    )
    assert placed.weights.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("method", "addons", "settings"), CASES)
def test_cuda_graphs_learn_what_eager_steps_do(method, addons, settings):
    eager, replayed = (
        train_two_tasks(method, addons, settings, use_graphs, device="cuda").evaluate(
            make_images("abcd", seed=1)
        )
        for use_graphs in (False, True)
    )
    assert replayed.accuracy == pytest.approx(eager.accuracy, abs=5)
