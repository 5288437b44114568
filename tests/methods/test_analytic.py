"""The method `analytic`."""

import math

import pytest
import torch
from helpers import make_images, make_learner, train_tasks

from everlearn import Plan, UserError
from everlearn.core import Batch
from everlearn.methods.analytic.method import compute_rotation_cross_entropy
from everlearn.methods.analytic.network import rotate_rows
from everlearn.nn.heads import ExitOutput


def test_half_of_a_batch_is_rotated_and_only_square_images_sideways():
    images = torch.rand(4, 3, 3, 3)
    rotated, labels = rotate_rows(images)
    assert labels.tolist() == [0, 0, 1, 2]
    assert rotated[:2].equal(images[:2])
    assert rotated[2].equal(images[2].flip(1).rot90())
    assert rotated[3].equal(images[3].flip(1).rot90(2))
    assert rotate_rows(torch.rand(4, 3, 5, 3))[1].tolist() == [0, 0, 0, 2]


def test_the_loss_is_over_all_rotations_of_all_classes():
    extra = {"rotated_logits": torch.tensor([[0.0, 2, 0, 0]]), "rotations": torch.tensor([1])}
    output = ExitOutput(torch.empty(1, 0), torch.tensor([[0.0, 1]]), extra)
    batch = Batch(torch.tensor([[0.0, 1]]), 0, torch.tensor([0.5, 0.5]), torch.tensor([0, 0]))
    expected = math.log(math.e + math.e**2 + 4) - (0.9 * 2 + 0.1 * 3 / 6)
    assert compute_rotation_cross_entropy(output, None, batch) == pytest.approx(expected)


def test_the_order_of_the_later_tasks_has_no_effect():
    pixels = make_images("abcdef", 10, seed=1).pixels
    forward = train_tasks(make_learner("analytic"), ["ab", "cd", "ef"])
    backward = train_tasks(make_learner("analytic"), ["ab", "ef", "cd"])
    logits = backward.predict(pixels).logits[:, [0, 1, 4, 5, 2, 3]]
    torch.testing.assert_close(logits, forward.predict(pixels).logits, rtol=0.01, atol=1)
    assert forward.evaluate(make_images("abcdef", 10, seed=1)).accuracy >= 90
    assert list(forward.state.networks) == ["main", "corrected"]
    assert list(forward.state.serving.views) == ["served"]


def test_settings_for_trained_exits_are_refused():
    with pytest.raises(UserError, match="analytic trains only the last exit"):
        Plan.make("analytic", ["exits"], settings={"exits.weight": 2})
