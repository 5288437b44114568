"""Runs WA jobs on Avalanche's loop, data sets, herding and ResNet-32. peers.py calls this.

Avalanche has no WA, so the loss and the alignment are added here, as a user would add them.
"""

import copy
import json
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models.resnet32 import resnet32
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.storage_policy import HerdingSelectionStrategy, ParametricBuffer
from PIL import Image
from torch.nn import functional as F
from torchvision import transforms as T


class Arrays(torch.utils.data.Dataset):
    def __init__(self, pixels, targets):
        self.pixels = pixels
        self.targets = targets.tolist()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return Image.fromarray(self.pixels[row]), self.targets[row]


class WeightAligning(Naive):
    teacher = memory = schedule = None
    old = seen = 0

    def train_dataset_adaptation(self, **options):
        self.adapted_dataset = self.experience.dataset.concat(self.memory.buffer).train()

    def forward(self):
        return self.model(self.mb_x)[:, : self.seen]

    def criterion(self):
        loss = F.cross_entropy(self.mb_output, self.mb_y)
        if not (self.old and self.is_training):
            return loss
        with torch.no_grad():
            teacher_probabilities = (self.teacher(self.mb_x)[:, : self.old] / 2).softmax(1)
        distilled = F.cross_entropy(self.mb_output[:, : self.old] / 2, teacher_probabilities)
        return loss.lerp(distilled, self.old / self.seen)

    def _after_training_epoch(self, **options):
        self.schedule.step()
        super()._after_training_epoch(**options)

    @torch.no_grad()
    def align(self):
        old = self.model.fc.weight[: self.old]
        new = self.model.fc.weight[self.old : self.seen]
        new *= old.norm(dim=1).mean() / new.norm(dim=1).mean()


def create_benchmark(job):
    arrays = np.load(job["arrays"])
    train, test = (Arrays(arrays[f"{s}_data"], arrays[f"{s}_targets"]) for s in ("train", "test"))
    plain = [T.ToTensor(), T.Normalize((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))]
    augmentations = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ColorJitter(63 / 255)]
    tasks = len({*train.targets}) // job["classes"]
    transforms = {
        "train_transform": T.Compose(augmentations + plain),
        "eval_transform": T.Compose(plain),
    }
    return nc_benchmark(train, test, tasks, task_labels=False, shuffle=False, **transforms)


def run_job(job):
    torch.manual_seed(job["seed"])
    result = {"accuracy": [], "training": [], "herding": []}
    start_time = time.perf_counter()
    benchmark = create_benchmark(job)
    model = resnet32(num_classes=benchmark.n_classes).to(job["device"])
    strategy = WeightAligning(
        model=model,
        optimizer=None,
        train_mb_size=128,
        eval_mb_size=128,
        train_epochs=job["epochs"],
        device=job["device"],
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    strategy.memory = ParametricBuffer(job["memory"], "class")
    for index, experience in enumerate(benchmark.train_stream):
        start = time.perf_counter()
        decay = 0.0002 if index else 0.0005
        strategy.old, strategy.seen = strategy.seen, strategy.seen + job["classes"]
        strategy.teacher = copy.deepcopy(model).eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=decay)
        strategy.optimizer = optimizer
        strategy.optimized_param_id = None
        strategy.schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, job["milestones"])
        strategy.train(experience, num_workers=job["workers"])
        if index:
            strategy.align()
        trained = time.perf_counter()
        herding = HerdingSelectionStrategy(copy.deepcopy(model), "avgpool")
        features = herding.make_sorted_indices_from_features
        herding.make_sorted_indices_from_features = lambda x, pick=features: pick(x.flatten(1))
        strategy.memory.selection_strategy = herding
        strategy.memory.post_adapt(strategy, experience)
        result["training"].append(trained - start)
        result["herding"].append(time.perf_counter() - trained)
        (score,) = strategy.eval(
            benchmark.test_stream[: index + 1], num_workers=job["workers"]
        ).values()
        result["accuracy"].append(100 * score)
    return result | {"seconds": time.perf_counter() - start_time}


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # the default of the Python that Avalanche targets
    jobs = Path(sys.argv[1])
    jobs.write_text(json.dumps([run_job(job) for job in json.loads(jobs.read_text())]))
