"""What a run measures after each task, other than its classifier's accuracy."""

import math
import statistics
import time

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.benchmark.schema import Drift
from everlearn.core import State
from everlearn.data.encoded import Pixels, decode_rows
from everlearn.data.images import Images
from everlearn.inference.batched import extract_features, get_batch_size
from everlearn.inference.predictor import Predictor
from everlearn.inference.scores import compute_percentage
from everlearn.losses import compute_kl_divergence
from everlearn.nn.network import BackboneNetwork
from everlearn.runtime.device import Device
from everlearn.storage import Json

_TIMED_CALL_COUNT = 30
_DRIFT_TEMPERATURE = 2


def compute_nearest_mean_accuracy(
    state: State, features: Tensor, labels: Tensor, device: Device
) -> float:
    """Return the accuracy of the nearest-mean-of-exemplars classifier.

    Args:
        state: Provides the network, and at least one exemplar.
        features: The main network's features of the test images.
        labels: Their class indices.
        device: The device that computes the exemplars' features.
    """
    memory = state.memory
    exemplar_features = F.normalize(extract_features(state.main, memory.pixels, device))
    class_sums = exemplar_features.new_zeros(len(memory.classes), exemplar_features.shape[1])
    class_sums.index_add_(0, memory.labels, exemplar_features)
    return compute_percentage((features @ F.normalize(class_sums).T).argmax(1) == labels)


def average_by_task(values: Tensor, image_tasks: Tensor) -> list[list[float]]:
    """Return the mean of `values` (image, column) over the images of each of `image_tasks`."""
    return [values[image_tasks == task].mean(0).tolist() for task in image_tasks.unique()]


def summarize_confidence(logits: Tensor, labels: Tensor, image_tasks: Tensor) -> Json:
    """Return the confidence keys of `ExitSummary` for one exit's `logits` (image, class)."""
    confidences, predicted = logits.softmax(1).max(1)
    means = []
    correct_means = []
    for task in image_tasks.unique():
        is_in_task = image_tasks == task
        means.append(float(confidences[is_in_task].mean()))
        correct_confidences = confidences[is_in_task & (predicted == labels)]
        correct_means.append(
            float(correct_confidences.mean()) if len(correct_confidences) else None
        )
    return {"confidence_by_task": means, "correct_confidence_by_task": correct_means}


def measure_latency(predictor: Predictor, pixels: Pixels) -> float:
    """Return the median seconds that `predictor` takes for the first image of `pixels`."""
    image = decode_rows(pixels, torch.tensor([0]))
    durations = []
    for _ in range(_TIMED_CALL_COUNT):
        start_time = time.perf_counter()
        predictor.predict(image)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_drift(old: State, new: State, test: Images, device: Device) -> dict[str, Drift]:
    """Return the drift from `old` to `new`, on the exemplars and `test` images of `old`."""
    images_by_name = {"memory": old.memory, "test": test.select(old.label_map.classes)}
    return {
        name: _compute_drift(old.main.eval(), new.main.eval(), images.pixels, device)
        for name, images in images_by_name.items()
        if len(images)
    }


@torch.no_grad()
def _compute_drift(
    old: BackboneNetwork, new: BackboneNetwork, pixels: Pixels, device: Device
) -> Drift:
    distances = []
    norms = []
    divergences = []
    min_probability = 1.0
    for batch in pixels.split(get_batch_size(new, device)):
        images = batch.to(device.torch_device)
        old_outputs = _compute_block_outputs(old, images)
        new_outputs = _compute_block_outputs(new, images)
        pairs = zip(old_outputs, new_outputs, strict=True)
        distances.append(torch.stack([(after - before).norm(dim=1) for before, after in pairs], 1))
        norms.append(torch.stack([output.norm(dim=1) for output in old_outputs], 1))

        old_logits = old.forward_last_exit(images).logits
        new_logits = new.forward_last_exit(images).logits[:, : old_logits.shape[1]]
        divergences.append(compute_kl_divergence(new_logits, old_logits, _DRIFT_TEMPERATURE))
        probabilities = (old_logits / _DRIFT_TEMPERATURE).softmax(1)
        min_probability = min(min_probability, float(probabilities.min()))

    mean_distances = torch.cat(distances).mean(0)
    relative_distances = (mean_distances / torch.cat(norms).mean(0).clamp(min=1e-12)).tolist()
    divergence = float(torch.cat(divergences).mean())
    return {
        "blocks": relative_distances[:-1],
        "features": relative_distances[-1],
        "distances": mean_distances.tolist(),
        "divergence": divergence,
        "gamma": math.sqrt(2 * max(divergence, 0)),
        "least_probability": min_probability,
    }


def _compute_block_outputs(network: BackboneNetwork, images: Tensor) -> list[Tensor]:
    outputs = network.backbone.forward_intermediates(network.normalize_images(images))
    return [output.flatten(1) for output in outputs]
