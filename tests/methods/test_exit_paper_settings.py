"""The settings that reproduce the early-exit authors' training."""

import pytest
import torch
from helpers import TASKS, get_state_tensors, make_images, make_learner, train_tasks
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import RandomResizedCrop

from everlearn import Plan, UserError
from everlearn.core import Batch
from everlearn.data.transforms import augment
from everlearn.inference.batched import compute_exit_logits, extract_exit_features
from everlearn.methods import bic
from everlearn.methods.icarl import compute_sigmoid_distillation
from everlearn.nn.heads import ExitOutput
from everlearn.training.optimizer import StageOptimizer

pytestmark = pytest.mark.usefixtures("shallow_backbone")


def test_resized_crop_changes_training_on_arrays():
    plain = train_tasks(make_learner(), TASKS[:1]).state
    cropped = train_tasks(make_learner(settings={"augment.resized_crop": True}), TASKS[:1]).state
    assert not torch.equal(plain.main.head.weight, cropped.main.head.weight)


def test_crop_sizes_are_distributed_as_torchvisions():
    image = torch.empty(3, 40, 40)
    boxes = [RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(2000)]
    expected = torch.tensor(boxes).float()[:, [3, 2]]
    actual = augment.sample_crop_sizes(20_000, 40, 40, torch.device("cpu"))
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(
        actual.quantile(quantiles, 0), expected.quantile(quantiles, 0), atol=1, rtol=0
    )


def test_a_crop_equals_a_resized_box_of_the_padded_image(monkeypatch):
    monkeypatch.setattr(augment, "sample_crop_sizes", lambda *_: torch.tensor([[10.0, 12.0]]))
    pixels = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8)
    options = Plan.make(recipe="paper").settings.augment
    actual = augment.apply_resized_crop(pixels, options).movedim(-1, 1)
    padded = F.pad(pixels.movedim(-1, 1).float(), [options.shift] * 4)
    boxes = padded.unfold(2, 12, 1).unfold(3, 10, 1).flatten(2, 3)[0].transpose(0, 1)
    errors = (F.interpolate(boxes, (16, 16), mode="bilinear") - actual).abs().amax((1, 2, 3))
    assert errors.min() < 0.01


def test_the_gradient_norm_is_clipped():
    settings = {"first.max_grad_norm": 1, "first.momentum": 0, "first.weight_decay": 0}
    schedule = Plan.make(recipe="paper", settings=settings).settings.first
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.tensor([30.0, 40.0])
    StageOptimizer([parameter], schedule, torch.float32).step()
    torch.testing.assert_close(parameter.data, -schedule.lr * torch.tensor([0.6, 0.8]))


def test_sigmoid_distillation_sums_over_the_old_classes():
    student, teacher = torch.randn(2, 5, 4)
    batch = Batch(torch.empty(0), 3, torch.empty(0), torch.empty(0))
    expected = sum(
        F.binary_cross_entropy(student[:, index].sigmoid(), teacher[:, index].sigmoid())
        for index in range(3)
    )
    actual = compute_sigmoid_distillation(
        ExitOutput(student, student), ExitOutput(teacher, teacher), batch
    )
    torch.testing.assert_close(actual, expected)


def test_nearest_mean_logits_are_negative_squared_distances(tmp_path):
    settings = {"icarl.nearest_mean": True, "exits.heads": "published"}
    train_tasks(make_learner("icarl", ["exits"], settings, tmp_path), TASKS[:2])
    learner = make_learner("icarl", ["exits"], settings, tmp_path)
    assert {"nearest_mean", "nearest_mean_without_tlc"} <= learner.state.serving.views.keys()
    memory = learner.state.memory
    pixels = make_images("abcd", 2, seed=1).pixels
    logits = compute_exit_logits(learner.predictor("nearest_mean").network, pixels, learner.device)
    stored_features = extract_exit_features(learner.state.main, memory.pixels, learner.device)
    test_features = extract_exit_features(learner.state.main, pixels, learner.device)
    for index, (stored, test) in enumerate(zip(stored_features, test_features, strict=True)):
        means = torch.stack(
            [F.normalize(stored[rows]).mean(0) for rows in memory.group_rows_by_class()]
        )
        expected = -torch.cdist(F.normalize(test), F.normalize(means)).square()
        torch.testing.assert_close(logits[:, index], expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:No images are held out")
@pytest.mark.parametrize("frozen", [False, True])
def test_lwf_can_freeze_the_old_heads_at_every_exit(frozen):
    settings = {"lwf.freeze_old_heads": frozen, "exits.heads": "published"}
    learner = train_tasks(make_learner("lwf", ["exits"], settings), TASKS[:1])
    before = get_state_tensors(learner.state)
    after = get_state_tensors(train_tasks(learner, TASKS[:2]).state)
    head_names = [name for name in before if ".head." in name or name.endswith(".blends")]
    unchanged = {torch.equal(after[name][: len(before[name])], before[name]) for name in head_names}
    assert unchanged == {frozen}


def test_bic_fits_on_augmented_copies_of_the_held_out_images(monkeypatch):
    calls = []

    def record_call(fixed_logits, scaled_logits, labels, n_old, double_softmax, shift_penalty):
        calls.append((labels, shift_penalty))
        return torch.tensor([1.0, 0])

    monkeypatch.setattr(bic, "fit_scale_and_shift", record_call)
    settings = {"held_out": 0.2, "bic.use_held_out": True, "bic.augmented_copies": 3}
    learner = train_tasks(
        make_learner("bic", [], settings | {"bic.shift_penalty": 0.05}), TASKS[:2]
    )
    ((labels, shift_penalty),) = calls
    assert torch.equal(labels, learner.state.held_out.labels.repeat(3))
    assert shift_penalty == 0.05


def test_bic_refuses_an_empty_held_out_set():
    with pytest.raises(UserError, match="held_out is 0"):
        train_tasks(make_learner("bic", [], {"bic.use_held_out": True}))


def test_tlc_on_augmented_images_changes_only_the_offsets():
    clean, augmented = (
        get_state_tensors(train_tasks(make_learner("replay", ["exits"], settings), TASKS[:2]).state)
        for settings in ({"exits.tlc": "on"}, {"exits.tlc": "on", "exits.tlc_augment": True})
    )
    changed = {name for name in clean if not torch.equal(clean[name], augmented[name])}
    assert "views.served.offsets" in changed
    assert not [name for name in changed if name.startswith("nets.")]
