"""The photo commands' accuracy, and their speed as ratios within this one run.

python benchmarks/photos.py DATA [PART...]     DATA holds train/ and test/ of class folders
"""

import argparse
import itertools
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from timing import measure_median_seconds, time_command

import everlearn
from everlearn import PhotoModel

ROUNDS = 3
PARTS = {}


def register_part(function):
    PARTS[function.__name__.removeprefix("benchmark_")] = function


class BenchmarkContext:
    def __init__(self, data, scratch_directory, backbone, precision):
        self.train = data / "train"
        self.test = data / "test"
        self.scratch_directory = scratch_directory
        self.backbone = backbone
        self.precision = precision
        self.classes = sorted(path.name for path in self.train.iterdir())
        self._path_indices = itertools.count()
        self._trained_models = {}

    def create_path(self):
        return self.scratch_directory / str(next(self._path_indices))

    def create_model(self):
        return PhotoModel(self.create_path(), precision=self.precision)

    def learn_directory(self, model, directory, addons=None):
        settings = {"backbone": self.backbone}
        return model.learn(directory, addons=addons, settings=settings, max_drop=100)

    def list_photos(self, classes):
        return [path for name in classes for path in sorted((self.train / name).iterdir())]

    def write_directory(self, photos, copies=1):
        """A delivery. Bytes after the end of a JPEG make each copy count as another photo."""
        root = self.create_path()
        for path, copy in itertools.product(photos, range(copies)):
            target = root / path.parent.name / f"{copy}-{path.name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes() + bytes(copy))
        return root

    def get_trained_model(self, addons=None):
        """A model of three deliveries, each removed once it is learned. `()` omits the exits."""
        if addons not in self._trained_models:
            model = self._trained_models[addons] = self.create_model()
            for classes in np.array_split(self.classes, 3):
                self.learn_directory(
                    model, directory := self.write_directory(self.list_photos(classes)), addons
                )
                shutil.rmtree(directory)
        return self._trained_models[addons]


@register_part
def benchmark_accuracy(context):
    scores = context.get_trained_model().evaluate(context.test)
    print(f"accuracy {scores['accuracy']:.2f}, mean confidence {100 * scores['confidence']:.2f}")


@register_part
def benchmark_unknown(context):
    """A quarter of the classes is withheld, in three draws."""
    for seed in range(3):
        known = random.Random(seed).sample(context.classes, int(0.75 * len(context.classes)))
        context.learn_directory(
            model := context.create_model(), context.write_directory(context.list_photos(known))
        )
        predictions = model.predict(context.test)
        unseen = np.array(
            [Path(prediction["path"]).parent.name not in known for prediction in predictions]
        )
        novelty, confidence, flagged = (
            np.array([prediction[key] for prediction in predictions])
            for key in ("novelty", "confidence", "unknown")
        )
        print(
            f"{len(context.classes) - len(known)} classes withheld: AUROC "
            f"{roc_auc_score(unseen, novelty):.3f} by novelty and "
            f"{roc_auc_score(unseen, -confidence):.3f} by confidence; flagged "
            f"{flagged[unseen].mean():.1%} of unseen and {flagged[~unseen].mean():.1%} of known; "
            f"{(novelty[unseen] > np.quantile(novelty[~unseen], 0.95)).mean():.1%} of unseen "
            "at exactly 5% of known"
        )


@register_part
def benchmark_exits(context):
    """What the default exits add to the CPU time of `learn` and `predict`."""
    photos = context.list_photos(context.classes[:9])[::3]
    directory = context.write_directory(photos)
    seconds = {(): [], None: []}
    for _, addons in itertools.product(range(ROUNDS), seconds):
        model = context.create_model()
        start = time.process_time()
        context.learn_directory(model, directory, addons)
        learned = time.process_time()
        model.predict(photos[::2])
        seconds[addons].append((learned - start, time.process_time() - learned))
    learn, predict = np.median(seconds[None], 0) / np.median(seconds[()], 0)
    print(f"{len(photos)} photos with exits: learn {learn:.3f}x, predict {predict:.3f}x the time")


def create_backbone_benchmark(context, device):
    """timm's network alone on ready tensors, in the same precision, at its best batch size."""
    network = device.move_module(
        timm.create_model(context.backbone, pretrained=True, num_classes=0).eval()
    )
    images = torch.randn(
        64, 3, *network.pretrained_cfg["input_size"][1:], device=device.torch_device
    )
    images = images.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def run(size, passes=1):
        with device.autocast():
            return [network(batch).cpu() for _ in range(passes) for batch in images.split(size)]

    times = measure_median_seconds(
        {size: lambda size=size: run(size) for size in (2, 4, 8, 16, 64)}
    )
    return lambda: run(min(times, key=times.get), 6), 6 * len(images)


def write_enlarged_photos(context, photos):
    """12-megapixel JPEGs, with enough grain for the file size of a phone's."""
    root = context.create_path()
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for path in photos:
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        pixels = (np.asarray(Image.open(path).resize((4000, 3000))) + grain).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(
            root / path.parent.name / path.name, quality=92
        )
    return root


@register_part
def benchmark_speed(context):
    """Start-up is taken out as the time of the same call on a few photos."""
    photos = context.list_photos(context.classes)[:420]
    directories = {
        "few": context.write_directory(photos[:20]),
        "small": context.write_directory(photos),
    }
    directories["12 MP"] = context.write_directory(
        sorted(write_enlarged_photos(context, photos[:40]).glob("*/*")), copies=5
    )
    files = {name: list(directory.glob("*/*")) for name, directory in directories.items()}
    print(f"12 MP files: {statistics.fmean(f.stat().st_size for f in files['12 MP']) / 1e6:.1f} MB")
    context.learn_directory(model := context.create_model(), directories["small"])
    options = ["--precision", context.precision]
    calls = {
        "learn, Python": lambda directory: context.learn_directory(
            context.create_model(), directory
        ),
        "predict, Python": model.predict,
        "learn, command": lambda directory: time_command(
            "learn", context.create_path(), directory, "--backbone", context.backbone, *options
        ),
        "predict, command": lambda directory: time_command(
            "predict", model.store.path, directory, *options
        ),
    }
    bare, count = create_backbone_benchmark(context, model.learner.device)
    for name, call in calls.items():
        jobs = {
            size: lambda f=directory, call=call: call(f) for size, directory in directories.items()
        }
        times = measure_median_seconds({"bare": bare, **jobs})
        small, large = (
            (len(files[size]) - len(files["few"])) / (times[size] - times["few"])
            for size in ("small", "12 MP")
        )
        print(
            f"{name}: {small:.1f}/s, {small * times['bare'] / count:.2f} of the bare backbone's "
            f"{count / times['bare']:.1f}/s; 12 MP {large / small:.2f} of that; "
            f"20 photos in {times['few']:.1f} s"
        )


@register_part
def benchmark_compute(context):
    """Against the model without exits."""
    variants = {"plain": (context.get_trained_model(addons=()), None)}
    variants |= {
        f"--compute {budget}": (context.get_trained_model(), budget) for budget in (0.7, 0.6, 0.5)
    }
    rates = {name: [] for name in variants}
    for round_index, (name, (model, budget)) in itertools.product(range(ROUNDS), variants.items()):
        scores = model.evaluate(context.test, compute=budget)
        rates[name].append(scores["photos_per_second"])
        if round_index == ROUNDS - 1:
            ratio = statistics.median(rates[name]) / statistics.median(rates["plain"])
            print(f"{name}: {scores['accuracy']:.2f} at {scores['compute']:.2f}, {ratio:.2f}x")


@register_part
def benchmark_scale(context):
    photos = context.list_photos(context.classes)[::4]
    measurements = []
    for copies in (1, 10):
        model = context.create_path()
        directory = context.write_directory(photos, copies)
        options = ["--precision", context.precision]
        learned = time_command("learn", model, directory, "--backbone", context.backbone, *options)
        measurements.append((*learned, *time_command("predict", model, directory, *options)))
    for name, few, many in zip(
        ("learn s", "learn MB", "predict s", "predict MB"), *measurements, strict=True
    ):
        print(
            f"{name}: {few:.0f} for {len(photos)} photos, {many / few:.2f}x for ten times as many"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--backbone", default="convnext_tiny.fb_in22k")
    parser.add_argument("--precision", default="auto")
    everlearn.configure_allocator()  # as the command line does
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        context = BenchmarkContext(
            options.data, Path(scratch_directory), options.backbone, options.precision
        )
        print(context.create_model().learner.device.describe_environment())
        for name in options.parts or PARTS:
            PARTS[name](context)


if __name__ == "__main__":
    main()
