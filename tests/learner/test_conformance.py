"""Requirements on every registered method, alone and with all add-ons that it supports.

Only the accuracy tests train to convergence. The others share one short run for each plan.
"""

import contextlib
import functools
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import (
    TASKS,
    TRANSFORMER_METHODS,
    KillAtEachStage,
    SimulatedKill,
    assert_tensors_equal,
    get_state_tensors,
    get_vit_settings,
    make_images,
    make_learner,
    train_tasks,
)

from everlearn import Learner, Plan, UserError, registry
from everlearn.training import stages
from everlearn.training.loop import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:No images are held out", "ignore:TLC is left")

METHODS = {name: registry.load_component("methods", name) for name in registry.REGISTRY["methods"]}
ADDONS = {name: registry.load_component("addons", name) for name in registry.REGISTRY["addons"]}
TEST_IMAGES = make_images("".join(TASKS), 10, seed=1)
OLD_TEST_IMAGES = TEST_IMAGES.select("".join(TASKS[:-1]))
PROBE_PIXELS = TEST_IMAGES.pixels[::5]
SHORT_TASKS = [make_images(names, 10) for names in TASKS]
DETERMINISTIC_METHODS = ("simplecil", "fecam")  # on a pretrained backbone, they train nothing
SAME_EXITS_AS_FECAM = ("simplecil", "ranpac", "acil", "fetril")  # they share its estimator
FULL_DEPTH_METHODS = ("gdumb", "ssil")  # they miss the accuracy bounds with fewer layers
ONE_METHOD_FOR_EACH_HEAD = ("balanced", "icarl", "lucir", "podnet")
SHORT_MEMORY = 18  # below the first task's size, so that every task discards images


def is_supported(method, addon):
    return ADDONS[addon].check_compatibility(METHODS[method]) is None


def list_supported_addons(method):
    return tuple(addon for addon in ADDONS if is_supported(method, addon))


def list_plans():
    """Return each method alone, and with all add-ons that it supports."""
    plans = []
    for method in METHODS:
        plans.append((method, ()))
        if list_supported_addons(method) and method not in SAME_EXITS_AS_FECAM:
            plans.append((method, list_supported_addons(method)))
    return plans


def list_accuracy_recipes(method, addons):
    """Return the recipes with which a plan is trained to convergence."""
    if method in TRANSFORMER_METHODS:  # their published schedules need real pretrained weights
        return ["fast"]
    if addons and method != "balanced":  # test_photos.py trains add-ons with "fast"
        return ["paper"]
    return ["fast", "paper"]


def parametrize_plans(plans):
    ids = ["+".join([method, *addons]) for method, addons in plans]
    return pytest.mark.parametrize(("method", "addons"), plans, ids=ids)


PLANS = list_plans()
# Add-ons only add to a method's stages and state, so a method's last plan includes its first.
LARGEST_PLANS = list(dict(PLANS).items())
PAIRS = [(method, addon) for method in METHODS for addon in ADDONS]


@pytest.fixture(autouse=True)
def _select_backbone(method, request):
    if method not in FULL_DEPTH_METHODS:
        request.getfixturevalue("shallow_backbone")


def make_short_learner(method, addons, settings=(), directory=None, **options):
    settings = {"memory": SHORT_MEMORY, **get_vit_settings(method), **dict(settings)}
    return make_learner(method, addons, settings, directory, **options)


def list_image_bytes(pixels):
    return {image.numpy().tobytes() for image in pixels}


@dataclass
class StageRecord:
    """What one training stage read and changed."""

    task_index: int
    image_bytes: set[bytes]
    held_out_bytes: set[bytes]
    changed_tensors: set[str]
    trained_tensors: set[str]


@dataclass
class ShortRun:
    """An uninterrupted run that was never saved, with its state after each task."""

    learner: Learner
    states: list
    stage_records: list[StageRecord]


@functools.cache
def get_short_run(method, addons):
    run = ShortRun(make_short_learner(method, addons), [], [])

    class RecordingTrainer(Trainer):
        def run_epochs(self, start_epoch, progress):
            trained_modules = torch.nn.ModuleList(self.stage.trained(self.network))
            if self.stage.live_teacher:
                trained_modules.append(self.state.networks[self.stage.teacher])
            trained_ids = set(map(id, trained_modules.state_dict(keep_vars=True).values()))
            tensors = torch.nn.ModuleDict(self.state.networks).state_dict(keep_vars=True)
            initial = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            yield from super().run_epochs(start_epoch, progress)
            # rsiat trains its head on placeholders, and adapted its branches on tokens.
            pixels = self.batches.pixels
            has_images = pixels.shape[1:] == SHORT_TASKS[0].pixels.shape[1:]
            record = StageRecord(
                self.task.index,
                list_image_bytes(pixels) if has_images else set(),
                list_image_bytes(self.state.held_out.pixels),
                {name for name in tensors if not torch.equal(tensors[name], initial[name])},
                {name for name in tensors if id(tensors[name]) in trained_ids},
            )
            run.stage_records.append(record)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(stages, "Trainer", RecordingTrainer)
        for images in SHORT_TASKS:
            run.learner.learn(images)
            run.states.append(run.learner.state)
    return run


@functools.cache
def get_finetune_accuracy(images_per_class, is_full_depth):
    """Return the accuracy on the old classes. `is_full_depth` is only a part of the cache key."""
    learner = make_learner("finetune", (), {"epochs": 8})
    for names in TASKS:
        learner.learn(make_images(names, images_per_class))
    return learner.evaluate(OLD_TEST_IMAGES).accuracy


@pytest.mark.parametrize(("method", "addon"), [pair for pair in PAIRS if not is_supported(*pair)])
def test_unsupported_addon_is_refused(method, addon):
    with pytest.raises(UserError, match=f"and {method} (keeps none|has none|grows more)"):
        Plan.make(method, [addon])


@pytest.mark.parametrize(("method", "addon"), [pair for pair in PAIRS if is_supported(*pair)])
def test_each_addon_works_without_the_others(method, addon):
    learner = make_short_learner(method, [addon], {"epochs": 1})
    for images in SHORT_TASKS[:2]:
        learner.learn(images.limit_per_class(4))
    assert learner.predict(PROBE_PIXELS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("method", "addons", "recipe"),
    [
        pytest.param(method, addons, recipe, id="+".join([method, *addons]) + f"-{recipe}")
        for method, addons in PLANS
        for recipe in list_accuracy_recipes(method, addons)
    ],
)
def test_method_learns_and_retains_with_a_memory(method, addons, recipe):
    images_per_class = 30 if method == "ssil" else 16
    epochs = 3 if method in TRANSFORMER_METHODS else 8
    settings = {"epochs": epochs, "memory": 2 * images_per_class}
    if (method, recipe) != ("fecam", "paper"):  # that form trains its own backbone
        settings |= get_vit_settings(method)
    if (method, recipe) == ("derpp", "paper"):  # its SGD without momentum needs far more steps
        settings |= {"first.momentum": 0.9, "later.momentum": 0.9}
    if "exits" in addons:
        # At full strength, TLC takes the distance between these few flat colors for a bias.
        settings["exits.tlc"] = "auto"
    learner = make_learner(method, addons, settings, recipe=recipe)
    learner.learn(make_images(TASKS[0], images_per_class))
    assert learner.evaluate(TEST_IMAGES.select(TASKS[0])).accuracy >= 90
    for names in TASKS[1:]:
        learner.learn(make_images(names, images_per_class))
    newest = TEST_IMAGES.select(TASKS[-1])
    within_task_labels = learner.predict(newest.pixels).logits[:, -2:].argmax(1)
    assert (within_task_labels == newest.labels).float().mean() >= 0.9
    if METHODS[method].keeps_exemplars or METHODS[method].freezes_backbone:
        # ssil's loss never compares an old class with a new one, and a task has only two classes.
        assert learner.evaluate(TEST_IMAGES).accuracy >= (50 if method == "ssil" else 75)
        if method != "ssil" or not addons:
            finetune_accuracy = get_finetune_accuracy(
                images_per_class, method in FULL_DEPTH_METHODS
            )
            assert learner.evaluate(OLD_TEST_IMAGES).accuracy >= finetune_accuracy + 20


@parametrize_plans([("balanced", ()), *LARGEST_PLANS])
def test_resuming_from_every_stage_is_bit_identical(method, addons, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    for task_count, images in enumerate(SHORT_TASKS, 1):
        torch.rand(task_count)  # the caller's random state must have no effect
        learner = make_short_learner(method, addons, directory=tmp_path)
        killer = KillAtEachStage()
        while len(learner.tasks) < task_count:
            with contextlib.suppress(SimulatedKill):
                learner.learn(images, killer)
        assert len(killer.stopped_in) >= 2
    actual = Learner.load(tmp_path, device="cpu", precision="float32")
    expected = get_short_run(method, addons).learner
    assert_tensors_equal(get_state_tensors(actual.state), get_state_tensors(expected.state))
    assert actual.classes == expected.classes
    assert torch.equal(actual.predict(PROBE_PIXELS).logits, expected.predict(PROBE_PIXELS).logits)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in DETERMINISTIC_METHODS])
def test_another_seed_gives_other_weights(method):
    learner = make_short_learner(method, (), {"seed": 1})
    learner.learn(SHORT_TASKS[0])
    first_state = get_short_run(method, ()).states[0]
    assert not torch.equal(learner.state.main.head.weight, first_state.main.head.weight)


@parametrize_plans([plan for plan in PLANS if METHODS[plan[0]].uses_gradients])
def test_stage_changes_only_its_trained_modules_and_reads_only_permitted_images(method, addons):
    run = get_short_run(method, addons)
    trained_task_count = 1 if METHODS[method].freezes_backbone else len(TASKS)
    if method in DETERMINISTIC_METHODS:
        trained_task_count = 0
    assert {record.task_index for record in run.stage_records} == set(range(trained_task_count))
    for record in run.stage_records:
        assert record.changed_tensors
        assert record.changed_tensors <= record.trained_tensors
        permitted = list_image_bytes(SHORT_TASKS[record.task_index].pixels)
        if record.task_index:
            permitted |= list_image_bytes(run.states[record.task_index - 1].memory.pixels)
        assert record.image_bytes <= permitted - record.held_out_bytes


@parametrize_plans(PLANS)
def test_memory_keeps_its_budget_and_the_teacher_is_deleted(method, addons):
    state = get_short_run(method, addons).learner.state
    expected_count = SHORT_MEMORY if METHODS[method].keeps_exemplars else 0
    if method == "joint":
        expected_count = sum(map(len, SHORT_TASKS))
    assert len(state.memory) + len(state.held_out) == expected_count
    assert "teacher" not in state.networks


@parametrize_plans([plan for plan in PLANS if "dlc" in plan[1]])
def test_dlc_leaves_the_method_bit_identical(method, addons):
    with_dlc = get_short_run(method, addons).learner
    without_dlc = get_short_run(method, tuple(name for name in addons if name != "dlc")).learner
    assert_tensors_equal(with_dlc.state.main.state_dict(), without_dlc.state.main.state_dict())
    assert torch.equal(with_dlc.state.memory.pixels, without_dlc.state.memory.pixels)
    base_logits = with_dlc.predictor("base").predict(PROBE_PIXELS).logits
    assert torch.equal(base_logits, without_dlc.predict(PROBE_PIXELS).logits)
    assert not torch.equal(base_logits, with_dlc.predict(PROBE_PIXELS).logits)


@parametrize_plans([plan for plan in PLANS if "exits" in plan[1]])
def test_unreachable_threshold_gives_the_last_exit(method, addons):
    predictor = get_short_run(method, addons).learner.predictor()
    predictor = replace(predictor, policy=replace(predictor.policy, fallback="last"))
    prediction = predictor.predict(PROBE_PIXELS, threshold=2)
    logits = predictor.network.forward_last_exit(PROBE_PIXELS).logits
    expected = logits + predictor.policy.offsets[-1]
    torch.testing.assert_close(prediction.logits, expected, atol=1e-3, rtol=1e-3)
    assert prediction.cost == pytest.approx(predictor.costs[-1])


@parametrize_plans(PLANS)
def test_irregular_tasks_give_finite_results(method, addons):
    learner = make_learner(method, addons, {"epochs": 1}, recipe="paper" if addons else "fast")
    tasks = {
        "one image": make_images("a", 1),
        "a last batch of one image": make_images("bcd", 11),
        "one class": make_images("e", 3),
        "no new class": make_images("bc", 5, seed=2),
        "an old and a new class": make_images("af", 12, seed=3),
    }
    for description, images in tasks.items():
        learner.learn(images)
        assert learner.predict(PROBE_PIXELS).logits.isfinite().all(), description
    assert learner.classes == tuple("abcdef")
    if "exits" in addons:
        assert learner.predict(PROBE_PIXELS, compute=0.8).logits.isfinite().all()


@pytest.mark.parametrize(("backbone", "recipe"), [("ours", "pretrained"), ("resnet32", "paper")])
@pytest.mark.parametrize("method", METHODS)
def test_method_runs_on_each_backbone_in_the_default_precision(method, backbone, recipe):
    addons = list_supported_addons(method)
    if backbone == "resnet32" and "dlc" in addons and method not in ONE_METHOD_FOR_EACH_HEAD:
        addons = ()  # how an add-on attaches to a backbone depends only on the kind of head
    settings = {"backbone": backbone, "epochs": 1}
    if method in TRANSFORMER_METHODS:  # they refuse any other backbone
        settings |= get_vit_settings(method)
    learner = make_learner(method, addons, settings, recipe=recipe, precision="auto")
    for names in TASKS[:2]:
        learner.learn(make_images(names, 4, side=8))
    pixels = make_images("ab", 2, side=8).pixels
    logits = learner.predict(pixels, compute=1 if addons else None).logits
    assert logits.shape == (4, 4)
    assert logits.isfinite().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@parametrize_plans(PLANS)
def test_model_from_a_gpu_predicts_on_a_cpu(method, addons, tmp_path):
    on_gpu = train_tasks(make_learner(method, addons, (), tmp_path, device="cuda"))
    on_cpu = make_learner(method, addons, (), tmp_path)
    logits = [learner.predict(TEST_IMAGES.pixels).logits for learner in (on_gpu, on_cpu)]
    torch.testing.assert_close(*logits, atol=0.05, rtol=0.01)
