"""The shortcuts that inference takes at an early exit give the results of the general code."""

import math

import pytest
import torch

from everlearn.inference.disagreement import find_lowest_threshold
from everlearn.nn.backbones.factory import build_backbone
from everlearn.nn.corrected_network import CorrectedNetwork
from everlearn.nn.fused_exit import fuse_exit
from everlearn.nn.moments import pool_moments
from everlearn.nn.network import BackboneNetwork, ExitSpec
from everlearn.nn.routing import compute_confidence, find_threshold, route_batch


def make_network(size, pooling="pooled"):
    """Return a network of three blocks, with an early exit after each of the first two."""
    blocks = [("conv", {"width": width}) for width in (4, 6, 8)]
    network = BackboneNetwork(build_backbone({"blocks": blocks, "taps": [(0, 1), (1, 1)]}), size)
    for block in (0, 1):
        network.add_exit(ExitSpec(block, pooling, 1, 1))
    network.add_task(5)
    return network.eval()


def route_logits(logits, threshold, measure="lead"):
    """Return the depth of each row, where both of two exits give `logits`."""
    return route_batch(lambda index, x: (x, x), 2, logits, threshold, "last", measure).depth


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_exit_equals_the_classifier_plus_its_offsets(dtype):
    network = make_network((8, 12))
    feature_map = torch.randn(3, 6, 8, 12, dtype=dtype)
    offsets = torch.randn(5)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        expected = network.forward_head(1, feature_map).logits + offsets
        torch.testing.assert_close(fuse_exit(network, 1, offsets)(feature_map), expected)


@pytest.mark.parametrize(("size", "pooling"), [((7, 8), "pooled"), ((8, 8), "published")])
def test_exit_with_uneven_windows_or_other_pooling_is_not_fused(size, pooling):
    assert fuse_exit(make_network(size, pooling), 0, torch.zeros(5)) is None


@pytest.mark.parametrize("measure", ["top", "lead"])
@pytest.mark.parametrize("class_count", [1, 2, 10])
def test_single_row_exits_exactly_where_its_confidence_reaches_the_threshold(measure, class_count):
    logits = torch.randn(20, class_count, generator=torch.Generator().manual_seed(0))
    for row in logits.split(1):
        confidence = compute_confidence(row, measure)
        above = confidence.nextafter(torch.tensor(math.inf))
        thresholds = torch.cat([confidence - 0.01, confidence, above, confidence + 0.01]).tolist()
        assert [int(route_logits(row, value, measure)) for value in thresholds] == [0, 0, 1, 1]


@pytest.mark.parametrize("measure", ["top", "lead"])
def test_thresholds_separate_images_whose_probability_rounds_to_one(measure):
    gaps = torch.linspace(20, 400, 200)
    logits = torch.stack([gaps, torch.zeros(200), -gaps], 1)
    assert (logits.softmax(1)[:, 0] == 1).all()
    confidences = compute_confidence(logits, measure)[:, None].expand(-1, 2)

    threshold = find_threshold(0.75, confidences, [0.5, 1], margin=0)
    assert route_logits(logits, threshold, measure).tolist() == [1] * 100 + [0] * 100
    agreements = torch.stack([torch.arange(200) >= 40, torch.ones(200, dtype=torch.bool)], 1)
    threshold = find_lowest_threshold(2, confidences, agreements)
    assert route_logits(logits, threshold, measure).tolist() == [1] * 40 + [0] * 160
    assert not route_logits(logits, 1, measure).any()
    assert route_logits(1e6 * logits, 1.01, measure).all()


@torch.no_grad()
def test_corrected_exit_after_the_first_block_reads_its_moments_and_deeper_exits_do_not():
    network = make_network((8, 8))
    images = torch.randint(256, (3, 8, 8, 3), dtype=torch.uint8)
    *maps, _ = network.backbone.forward_intermediates(network.normalize_images(images))
    first, second, third = map(pool_moments, maps)
    outputs = CorrectedNetwork(network, max_features=1000).forward_all_exits(images)
    expected = [first, second, torch.cat([third, second], 1)]
    torch.testing.assert_close([output.features for output in outputs], expected)
