import pytest
import torch
from helpers import make_images, make_learner, train_tasks
from torchvision.transforms import AutoAugment, InterpolationMode, autoaugment

from everlearn import Images
from everlearn.data.transforms.autoaugment import _load_policy, apply_autoaugment, apply_cutout
from everlearn.training.loop import Trainer

IMAGE = make_images("k", 1, side=32).pixels
OPERATIONS = sorted(
    {(name, level or 0) for policy in _load_policy()[0] for name, _, level in policy}
)


@pytest.mark.parametrize(("name", "level"), OPERATIONS)
def test_each_operation_matches_torchvision(name, level):
    magnitudes, _ = AutoAugment()._augmentation_space(10, (32, 32))[name]
    magnitude = float(magnitudes[level]) if magnitudes.ndim else 0
    x = IMAGE.permute(0, 3, 1, 2)
    expected = autoaugment._apply_op(x, name, magnitude, InterpolationMode.NEAREST, [128.0] * 3)
    assert (_load_policy()[1][name](x.clone(), level / 9).float() - expected).abs().mean() < 0.6


def test_policies_are_sampled_per_image_and_the_input_is_unchanged():
    copies = IMAGE.repeat(300, 1, 1, 1)
    assert len(apply_autoaugment(copies).unique(dim=0)) > 30
    assert torch.equal(copies, IMAGE.expand_as(copies))


def test_cutout_is_one_square_of_half_the_side():
    holes = apply_cutout(torch.ones(500, 32, 32, 3, dtype=torch.uint8))[..., 0] == 0
    heights = holes.any(2).sum(1)
    widths = holes.any(1).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * widths)
    assert (heights.min(), heights.max()) == (8, 16)


@pytest.mark.parametrize(("until", "epoch_count"), [(1, 5), (0.6, 3), (0, 0)])
def test_auto_until_disables_it_in_the_last_epochs(monkeypatch, until, epoch_count):
    has_cutout = []
    original_step = Trainer.step

    def record_step(trainer, images, *arguments):
        has_cutout.append(not images.all())
        return original_step(trainer, images, *arguments)

    monkeypatch.setattr(Trainer, "step", record_step)
    white = Images.from_arrays(torch.full((8, 16, 16, 3), 255, dtype=torch.uint8), [*"ab"] * 4)
    settings = {"augment.auto": True, "augment.auto_until": until, "epochs": 5}
    make_learner("replay", (), settings).learn(white)
    assert has_cutout == [True] * epoch_count + [False] * (5 - epoch_count)


@pytest.mark.usefixtures("shallow_backbone")
def test_autoaugment_trains_with_dlc():
    learner = train_tasks(
        make_learner("icarl", ["dlc"], {"augment.auto": True, "epochs": 12}), ["ab", "cd"]
    )
    assert learner.evaluate(make_images("abcd", 10, seed=1)).accuracy >= 70
