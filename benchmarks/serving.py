"""What the add-ons and AutoAugment cost, against the plain network."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from timing import StageTimer, measure_median_seconds

from everlearn import Learner, Plan
from everlearn.addons.dlc.network import AdapterLayout, DLCNetwork
from everlearn.core.label_map import LabelMap
from everlearn.inference.batched import compute_exit_logits
from everlearn.inference.predictor import Predictor
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.dlc import get_default_gate_width
from everlearn.nn.lora import find_target_modules
from everlearn.nn.network import BackboneNetwork, ExitSpec
from everlearn.nn.routing import compute_confidence


def measure_speed_ratio(plain, other, batches):
    """How many times as fast `other` is. The two take turns on each batch."""
    times = [
        measure_median_seconds({f: partial(f, batch) for f in (plain, other)}, 5)
        for batch in batches
    ]
    return sum(batch_times[plain] for batch_times in times) / sum(
        batch_times[other] for batch_times in times
    )


def benchmark_exits(context):
    """Briefly trained networks, with the threshold that takes 70% of the multiply-adds here."""
    data = context.dataset
    names = context.dataset.train.classes[:10]
    test = data.test.select(names).pixels[:768]
    for backbone, epochs in {"strided": 5, "resnet32": 1, "resnet18": 1}.items():
        settings = {"backbone": backbone, "epochs": epochs, "exits.tlc": "auto"}
        plan = Plan.make("replay", ["exits"], "fast", settings)
        learner = Learner(None, plan, **context.hardware)
        learner.learn(data.train.select(names).limit_per_class(100 * epochs))
        predictor = learner.predictor()
        plain_network = copy.deepcopy(learner.state.main)
        del plain_network.exit_specs[:], plain_network.early[:]
        confidences = compute_confidence(
            compute_exit_logits(predictor.network, test, predictor.device), predictor.policy.measure
        )
        predictor = replace(
            predictor, policy=replace(predictor.policy, confidences=confidences, margin=0)
        )
        predict_with_exits = partial(predictor.predict, threshold=predictor.get_threshold(0.7))
        plain = Predictor(
            plain_network, plain_network, None, predictor.label_map, predictor.device
        ).predict
        for size, pixels in {1: test[::3], 256: test}.items():
            ratio = measure_speed_ratio(plain, predict_with_exits, pixels.split(size))
            cost = predict_with_exits(pixels).cost
            print(f"{backbone}, batch {size}: {ratio:.2f}x at a cost of {cost:.2f}")


class DLCCase(NamedTuple):
    backbone: str
    side: int
    task_count: int
    rank: int
    residual: bool
    batch_size: int
    image_count: int
    with_exits: bool = False


DLC_CASES = [
    DLCCase("resnet18-224px", 224, 20, rank=16, residual=False, batch_size=8, image_count=16),
    DLCCase("convnext_tiny", 224, 20, rank=16, residual=True, batch_size=4, image_count=4),
    DLCCase("strided", 32, 10, rank=8, residual=True, batch_size=256, image_count=512),
    DLCCase(
        "strided", 32, 10, rank=8, residual=True, batch_size=256, image_count=512, with_exits=True
    ),
]


def create_dlc_predictors(case, device):
    """Return predictors for the plain network and for DLC on it, with random weights."""
    plain = BackboneNetwork(create_backbone(case.backbone), (case.side, case.side))
    plain.add_task(100)
    base = copy.deepcopy(plain)
    if case.with_exits:
        for block_index, weight in base.backbone.exit_weights.items():
            base.add_exit(ExitSpec(block_index, "pooled", weight, weight))
    targets = find_target_modules(base.backbone)[-1:]
    gate_width = get_default_gate_width(base.width)
    layout = AdapterLayout(targets, case.rank, 1, gate_width, case.residual)
    task_sizes = [100 // case.task_count] * case.task_count
    with_dlc = DLCNetwork(base, layout, task_sizes, auxiliary=False)
    label_map = LabelMap().add_classes(map(str, range(100)))
    return [
        Predictor(device.move_module(network), plain, None, label_map, device)
        for network in (plain, with_dlc)
    ]


def benchmark_dlc(context):
    """One adapter for each task, without a budget. Both networks run as fused copies."""
    for case in DLC_CASES:
        plain, with_dlc = create_dlc_predictors(case, context.device)
        name = f"{case.backbone}, {case.task_count} tasks{' and exits' if case.with_exits else ''}"
        print(f"{name}: {with_dlc.costs[-1]:.3f}x the multiply-adds")
        pixels = torch.randint(256, (case.image_count, case.side, case.side, 3), dtype=torch.uint8)
        for batch_size, images in {1: pixels[:32], case.batch_size: pixels}.items():
            ratio = measure_speed_ratio(plain.predict, with_dlc.predict, images.split(batch_size))
            print(f"{name}: {1 / ratio:.3f}x the latency at batch {batch_size}")


def benchmark_autoaugment(context):
    train = context.dataset.train
    images = train.select(train.classes[:10])
    for recipe in ("fast", "paper"):
        times = dict.fromkeys((False, True), math.inf)
        for auto in [*times] * 3:
            plan = Plan.make("finetune", (), recipe, {"augment.auto": auto, "epochs": 2})
            Learner(None, plan, **context.hardware).learn(images, timer := StageTimer())
            times[auto] = min(times[auto], *timer.get_seconds_by_task())
        print(f"AutoAugment: {times[True] / times[False]:.3f}x the time of training under {recipe}")
