"""Every method, add-on and command, through the command line and through Python.

These are parts of speed.py. The inputs are synthetic and the networks tiny, so that overhead shows.
"""

import io
import json
import os
import statistics
import subprocess
import sys
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import timm
from PIL import Image
from safetensors.torch import save_file
from timing import StageTimer, make_images, time_call, time_command

import everlearn
from everlearn.benchmark.comparison import list_rows
from everlearn.registry import REGISTRY

# Classes, training images of each, and an image's side.
METHOD_INPUTS = {"small": (6, 10, 20), "large": (15, 40, 32)}
# Classes, and photos of each.
COMMAND_INPUTS = {"small": (3, 12), "large": (100, 10)}
VIT_METHODS = (
    "simplecil",
    "ranpac",
    "l2p",
    "dualprompt",
    "coda-prompt",
    "ease",
    "rsiat",
    "adapted",
)
# Their default sizes take seconds to solve, whatever the input, or exceed the tiny ViT.
REDUCED_SETTINGS = {
    "acil": {"acil.width": 1024},
    "adapted": {"adapted.head_blocks": 3},
    "ranpac": {"ranpac.width": 1024},
    "analytic": {"analytic.max_features": 1024},
    "drift": {"drift.max_features": 1024},
}
PHOTO_SETTINGS = {"backbone": "mini", "pretrained": False, "photo_size": 32}
CLASSIFIER_NAME = "test_resnet"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # including those of subprocesses

    def __str__(self):
        return f"{self.seconds:5.2f} s ({self.cpu_seconds:5.2f} CPU)"


def measure_call(function, *arguments, **options):
    """Return the `Timing` and the result of one call."""
    cpu_start = sum(os.times()[:4])
    seconds, result = time_call(function, *arguments, **options)
    return Timing(seconds, sum(os.times()[:4]) - cpu_start), result


def format_settings(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def write_shards(context, classes, per_class, side):
    directory = context.create_path()
    directory.mkdir()
    for seed, (split, count) in enumerate({"train": per_class, "test": per_class // 5}.items()):
        images = make_images(classes, count, side, seed)
        files = []
        for image in images.pixels.numpy():
            Image.fromarray(image).save(file := io.BytesIO(), "PNG", compress_level=1)
            files.append(file.getvalue())
        table = pa.table({"image": files, "label": images.labels.numpy()})
        pq.write_table(table, directory / f"{split}.parquet")
    return directory


def write_tiny_vit(context):
    """Return a directory that holds a ViT of six narrow blocks, with random weights."""
    architecture = "vit_tiny_patch16_224"
    model_args = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 6, "num_heads": 2}
    directory = context.create_path()
    directory.mkdir()
    network = timm.create_model(architecture, num_classes=0, **model_args)
    save_file(network.state_dict(), directory / "model.safetensors")
    config = {
        "architecture": architecture,
        "model_args": model_args,
        "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def get_run_settings(names, backbone_settings):
    """Return the settings for a run of the methods and add-ons `names`."""
    settings = {"epochs": 1, "memory": 150, **backbone_settings}
    for name in names:
        settings |= REDUCED_SETTINGS.get(name, {})
    return settings


def time_run(context, data, class_count, method, addons, backbone_settings):
    """Return the `Timing` of three tasks in Python, and the fraction of it in training steps."""
    timer = StageTimer()
    timing, _ = measure_call(
        context.run,
        data,
        methods=[method],
        addons=addons,
        recipe="fast",
        inc=class_count // 3,
        settings=get_run_settings([method, *addons], backbone_settings),
        feature_cache_size=0,
        progress=timer,
    )
    return timing, sum(timer.get_seconds_by_task()) / timing.seconds


def time_run_command(context, data, class_count, methods, addons, backbone_settings):
    """Print the time of one command that runs all of `methods`, and each run's part of it."""
    out = context.create_path()
    arguments = ["run", data, "--out", out, "--recipe=fast", f"--inc={class_count // 3}"]
    arguments += ["--feature-cache-size=0", *context.flags]
    arguments += [f"--method={name}" for name in methods]
    arguments += [f"--add={name}" for name in addons]
    arguments += format_settings(get_run_settings([*methods, *addons], backbone_settings))
    timing, (_, peak_mb) = measure_call(time_command, *arguments)
    runs = json.loads((out / "results.json").read_text())["runs"]
    parts = ", ".join(f"{'+'.join([run['method'], *addons])} {run['seconds']:.2f}" for run in runs)
    print(f"command: {timing}, {peak_mb:.0f} MB; seconds of its runs: {parts}")


def benchmark_methods(context, command_size="small"):
    """Three tasks of one epoch, in Python on both inputs and as commands on `command_size`.

    Methods share a command, since each start takes seconds.
    """
    datasets = {size: write_shards(context, *shape) for size, shape in METHOD_INPUTS.items()}
    convolutional = {"backbone": "mini", "pretrained": False}
    vit = {"backbone": str(write_tiny_vit(context)), "pretrained": True}
    groups = [
        ([name for name in REGISTRY["methods"] if name not in VIT_METHODS], convolutional),
        ([name for name in REGISTRY["methods"] if name in VIT_METHODS], vit),
    ]
    cases = [(name, [], settings) for names, settings in groups for name in names]
    cases += [("icarl", [name], convolutional) for name in REGISTRY["addons"]]
    small = (context, datasets["small"], METHOD_INPUTS["small"][0])
    time_run(*small, "replay", [], convolutional)  # the first call in a process also imports
    for method, addons, settings in cases:
        cells = []
        for size, (class_count, _, _) in METHOD_INPUTS.items():
            timing, step_fraction = time_run(
                context, datasets[size], class_count, method, addons, settings
            )
            cells.append(f"{size} {timing}, {step_fraction:4.0%} in steps")
        print(f"{'+'.join([method, *addons]):18} Python: {'; '.join(cells)}")
    command_input = (context, datasets[command_size], METHOD_INPUTS[command_size][0])
    for methods, settings in groups:
        time_run_command(*command_input, methods, [], settings)
    time_run_command(*command_input, ["icarl"], list(REGISTRY["addons"]), convolutional)


def time_api_and_command(context, data, method="balanced", addons=(), inc=5, **settings):
    """Seconds in Python, its StageTimer, and the command's seconds and peak megabytes."""
    settings = {"epochs": 1, "backbone": "strided", "pretrained": False} | settings
    options = {"methods": [method], "addons": addons, "recipe": "fast", "inc": inc}
    api_seconds, _ = time_call(
        context.run, data, settings=settings, progress=(timer := StageTimer()), **options
    )
    arguments = ["run", data, "--out", context.create_path(), f"--method={method}", f"--inc={inc}"]
    arguments += ["--recipe=fast", *context.flags, *(f"--add={name}" for name in addons)]
    return (
        api_seconds,
        timer,
        *time_command(*arguments, *format_settings(settings)),
    )


def benchmark_shapes(context):
    """The default with both add-ons, two epochs; the rate is against the first shape's."""
    baseline = None
    for classes, per_class, side in [(20, 200, 32), (20, 200, 17), (20, 30, 128), (1000, 10, 32)]:
        data = write_shards(context, classes, per_class, side)
        options = {"addons": ["dlc", "exits"], "inc": classes // 2, "epochs": 2}
        api_seconds, timer, command_seconds, peak_mb = time_api_and_command(
            context, data, memory=4 * classes, **options
        )
        baseline = baseline or classes * per_class * side**2 / api_seconds
        print(
            f"{classes} classes, {side} px: Python {api_seconds:.1f} s, "
            f"{classes * per_class * side**2 / api_seconds / baseline:.2f}x the pixels a second, "
            f"{sum(timer.get_seconds_by_task()) / api_seconds:.0%} in steps; "
            f"command {command_seconds:.1f} s, {peak_mb:.0f} MB"
        )


def benchmark_task_scaling(context):
    """100 tasks of one class. The memory is full from the fifth on, so tasks have equal steps."""
    data = write_shards(context, 100, 60, 32)
    for addons in ([], ["exits"], ["dlc"]):
        _, timer, _, peak_mb = time_api_and_command(context, data, addons=addons, inc=1, memory=300)
        arguments = [
            "run",
            data,
            "--out",
            context.create_path(),
            "--inc=1",
            "--epochs=1",
            "--memory=300",
            "--backbone=strided",
        ]
        _, early_peak = time_command(
            *arguments, "--tasks=20", *context.flags, *(f"--add={a}" for a in addons)
        )
        steps = timer.get_seconds_by_task()
        tasks = [b - a for a, b in pairwise(timer.task_end_times)]
        growth = [statistics.median(x[-10:]) / statistics.median(x[10:20]) for x in (steps, tasks)]
        print(
            f"{'+'.join(['balanced', *addons])}, tasks 91-100 to 11-20: steps {growth[0]:.2f}x, "
            f"whole task {growth[1]:.2f}x, "
            f"peak memory {peak_mb / early_peak:.2f}x ({peak_mb:.0f} MB)"
        )


def write_photo_directory(context, classes, per_class, seed):
    root = context.create_path()
    images = make_images(classes, per_class, 48, seed)
    for row, (image, label) in enumerate(zip(images.pixels.numpy(), images.labels, strict=True)):
        (root / images.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / images.classes[label] / f"{row}.jpg", quality=90)
    return root


def write_classifier(context, class_count):
    """Return the checkpoint of a tiny timm classifier with random weights."""
    path = context.create_path().with_suffix(".safetensors")
    save_file(timm.create_model(CLASSIFIER_NAME, num_classes=class_count).state_dict(), path)
    return path


def list_photo_calls(context, class_count, per_class):
    """Return each photo command's arguments, and the same call in Python on another model."""
    photos = write_photo_directory(context, class_count, per_class, seed=0)
    test_photos = write_photo_directory(context, class_count, per_class, seed=1)
    photo = min(photos.glob("*/*"))
    checkpoint = write_classifier(context, class_count)
    directory = context.create_path()
    path = context.create_path()
    model = everlearn.PhotoModel(path, **context.hardware)
    imported = everlearn.PhotoModel(context.create_path(), **context.hardware)
    page = context.create_path().with_suffix(".html")
    triage = context.create_path().with_suffix(".html")
    onnx = context.create_path().with_suffix(".onnx")
    names = ["class0001", "class0002"]
    return [
        (
            ["learn", directory, photos, *format_settings(PHOTO_SETTINGS)],
            partial(model.learn, photos, settings=PHOTO_SETTINGS),
        ),
        (["predict", directory, test_photos], partial(model.predict, test_photos)),
        (
            ["predict --report", triage, directory, test_photos, "--min-confidence=1"],
            partial(model.predict, test_photos, report=triage, min_confidence=1),
        ),
        (
            ["evaluate --report", page, directory, test_photos],
            partial(model.evaluate, test_photos, report=page),
        ),
        (["calibrate", directory, test_photos], partial(model.calibrate, test_photos)),
        (["export", directory, onnx], partial(model.export, onnx)),
        (
            ["export --int8 --compute=0.9", directory, onnx, "--calibration", test_photos],
            partial(model.export, onnx, int8=True, compute=0.9, calibration=test_photos),
        ),
        (["photos", directory], model.list_photos),
        (["audit", directory], model.audit),
        (
            ["forget", directory, photo, "--max-drop=100"],
            partial(model.forget, photo, max_drop=100),
        ),
        (
            ["rebuild", directory, photos, "--backbone=strided", "--out", context.create_path()],
            partial(model.rebuild, photos, backbone="strided", out=context.create_path()),
        ),
        (
            [
                "import",
                context.create_path(),
                checkpoint,
                "--photos",
                photos,
                "--backbone",
                CLASSIFIER_NAME,
            ],
            partial(imported.import_checkpoint, checkpoint, photos, backbone=CLASSIFIER_NAME),
        ),
        (
            ["classes rename", directory, "class0000", "x"],
            partial(everlearn.rename_class, path, "class0000", "x"),
        ),
        (
            ["classes merge", directory, *names, "--into=y"],
            partial(everlearn.merge_classes, path, names, "y"),
        ),
        (["classes retire", directory, "y"], partial(everlearn.retire_classes, path, ["y"])),
        (["info", directory], partial(everlearn.info, path)),
        (["rollback", directory], partial(everlearn.rollback, path)),
        (["prune", directory, "--keep=1"], partial(everlearn.prune, path, keep=1)),
    ]


def list_benchmark_calls(context, class_count):
    """Return the arguments of `report` and `reproduce`, and the same calls in Python."""
    out = context.create_path()
    data = write_shards(context, class_count, 5, 16)
    context.run(data, out, settings={"epochs": 1, "backbone": "mini"})
    page = out / "report.html"
    row = "cifar100-b10inc10-wa"
    estimate = {"rows": [row], "recipe": "fast", "estimate_only": True, **context.hardware}
    return [
        (["report", out, "--out", page], partial(everlearn.report, [out], page)),
        (["reproduce --list", "dlc-table1"], partial(list_rows, "dlc-table1")),
        (
            ["reproduce --estimate", "dlc-table1", "--row", row, "--recipe=fast", *context.flags],
            partial(everlearn.reproduce, "dlc-table1", context.create_path(), **estimate),
        ),
    ]


def benchmark_commands(context, command_size="small"):
    """In Python on both inputs, and as commands on `command_size`."""
    calls_by_size = {
        size: [
            *list_photo_calls(context, class_count, per_class),
            *list_benchmark_calls(context, class_count),
        ]
        for size, (class_count, per_class) in COMMAND_INPUTS.items()
    }
    for index, ((name, *arguments), _) in enumerate(calls_by_size[command_size]):
        small_call, large_call = (calls[index][1] for calls in calls_by_size.values())
        small, _ = measure_call(small_call)  # including any import that it is the first to need
        large, _ = measure_call(large_call)
        command, (_, peak_mb) = measure_call(time_command, *name.split(), *arguments)
        print(
            f"{name:28} Python: small {small}, large {large}; command {command}, {peak_mb:.0f} MB"
        )
    time_usage_errors(context)


def benchmark_large_commands(context):
    """The two parts above, with the commands on the large inputs."""
    benchmark_methods(context, "large")
    benchmark_commands(context, "large")


def time_usage_errors(context):
    missing = str(context.create_path())
    for arguments in (
        ["run", "digits", "--method=unknown"],
        ["run", "digits", "--set=later.lr=fast"],
        ["learn", missing, missing],
        ["run", "digits", "--method=finetune", "--add=dlc"],  # this one needs torch
    ):
        command = [sys.executable, "-m", "everlearn", *arguments]
        timing, process = measure_call(subprocess.run, command, capture_output=True, text=True)
        assert process.returncode == 2, process.stderr
        print(f"{timing} {process.stderr.strip()[:70]}")
