"""Tiny data and learners for the tests."""

import functools
import io
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import save_file

from everlearn import Dataset, Images, Learner, PhotoModel, Plan, Progress, registry
from everlearn.serialization.state import serialize_state

CLASS_NAMES = "abcdefghijklmnopqrstuvwxyz"
TASKS = ("ab", "cd", "ef")
QUICK_SETTINGS = {
    "backbone": "mini",
    "pretrained": False,
    "memory": 60,
    "epochs": 2,
    "first.batch_size": 16,
    "later.batch_size": 16,
    "augment.shift": 1,
}
QUICK_METHOD_SETTINGS = {
    "ranpac": {"ranpac.width": 96, "ranpac.adapter": False},
    "acil": {"acil.width": 96},
}
# The methods that run only on a ViT, with settings for one of two blocks.
TRANSFORMER_METHODS = {
    "l2p": {"l2p.pool_size": 4, "l2p.top_k": 2, "l2p.length": 2},
    "dualprompt": {"dualprompt.shared_blocks": 1, "dualprompt.task_blocks": 1},
    "coda-prompt": {"coda-prompt.blocks": 2, "coda-prompt.components": 2},
    "ease": {"ease.adapter_width": 4},
    "rsiat": {"rsiat.adapter_width": 4, "rsiat.alignment_epochs": 1},
    "adapted": {"adapted.head_blocks": 2, "adapted.head_stride": 1, "adapted.rank": 2},
}
TINY_VIT_ARGUMENTS = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}


def make_images(names, per_class=30, seed=0, side=16):
    """Noisy images in which each class has its own upper and lower colour."""
    noise = torch.Generator().manual_seed(seed)
    pixels = []
    for name in names:
        digits = [CLASS_NAMES.index(name) * 7 // 3**power % 3 for power in range(3)]
        upper = 50 + 75 * torch.tensor(digits)
        halves = torch.stack([upper, upper.roll(1)]).repeat_interleave(side // 2, 0)
        pixels.append(halves[:, None] + 25 * torch.randn(per_class, side, side, 3, generator=noise))
    labels = [name for name in names for _ in range(per_class)]
    return Images.from_arrays(torch.cat(pixels).clamp(0, 255).byte(), labels)


def describe_shallow_network():
    """Return a layout that can replace "mini": see the fixture `shallow_backbone`."""
    blocks = [
        ("conv", {"width": 16, "kernel": 4, "stride": 2}),
        ("conv", {"width": 16, "stride": 2}),
        ("conv", {"width": 32, "pool": True}),
        ("conv", {"width": 48, "kernel": 1}),
    ]
    return {"blocks": blocks, "taps": [(1, 0.3), (2, 0.3)]}


def make_dataset(names="abcdef"):
    return Dataset(make_images(names), make_images(names, 10, seed=1))


@functools.cache
def save_tiny_transformer(architecture, random_vectors=True, **model_args):
    """Return a `TemporaryDirectory` with the config and random weights of a tiny timm network.

    Without `random_vectors`, biases and norms keep their initial values. The features then depend
    more on the image, and a linear head learns them in a few steps.
    """
    import timm

    model_args = TINY_VIT_ARGUMENTS | model_args
    directory = tempfile.TemporaryDirectory()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = timm.create_model(architecture, num_classes=0, **model_args)
        for parameter in model.parameters():  # timm's initial blocks are nearly the identity
            if random_vectors or parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    save_file(model.state_dict(), Path(directory.name, "model.safetensors"))
    config = {
        "architecture": architecture,
        "model_args": model_args,
        "pretrained_cfg": {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    Path(directory.name, "config.json").write_text(json.dumps(config))
    return directory


def get_vit_settings(method):
    """Return the settings of a tiny pretrained ViT if `method` is meant for one, else none."""
    if method in TRANSFORMER_METHODS:
        backbone = save_tiny_transformer("vit_tiny_patch16_224", random_vectors=False, depth=2).name
        return {"backbone": backbone, "pretrained": True, **TRANSFORMER_METHODS[method]}
    if method not in ("simplecil", "ranpac", "fecam"):
        return {}
    settings = {"backbone": save_tiny_transformer("vit_tiny_patch16_224").name, "pretrained": True}
    if method == "ranpac":
        settings |= {"ranpac.adapter": True, "ranpac.adapter_width": 4}
    return settings


def get_method_settings(method):
    """Return the settings that `method` needs in addition to, or instead of, QUICK_SETTINGS."""
    if method in TRANSFORMER_METHODS:
        return get_vit_settings(method)
    return QUICK_METHOD_SETTINGS.get(method, {})


def get_quick_settings(method):
    """Return the part of QUICK that has an effect on `method`; any other setting is refused."""
    kind = registry.load_component("methods", method)
    settings = get_method_settings(method)
    if not kind.uses_gradients or method == "ranpac":
        return settings | {key: QUICK_SETTINGS[key] for key in ("backbone", "pretrained")}
    shared_settings = {
        key: value
        for key, value in QUICK_SETTINGS.items()
        if (key != "memory" or kind.keeps_exemplars)
        and (key != "later.batch_size" or not kind.freezes_backbone)
    }
    return shared_settings | settings


def make_learner(method="balanced", addons=(), settings=(), folder=None, recipe="fast", **hardware):
    defaults = QUICK_SETTINGS | get_method_settings(method)
    plan = Plan.resolve(method, addons, recipe, dict(settings), defaults=defaults)
    return Learner(folder, plan, **{"device": "cpu", "precision": "float32"} | hardware)


def train_tasks(learner, tasks=TASKS, progress=None):
    """The learner, after those of `tasks` that it has not learned yet."""
    for names in tasks[len(learner.tasks) :]:
        learner.learn(make_images(names), progress)
    return learner


def get_state_tensors(state):
    return {name: tensor.detach().clone() for name, tensor in serialize_state(state)[1].items()}


def assert_tensors_equal(one, other):
    assert one.keys() == other.keys()
    assert [name for name in one if not torch.equal(one[name], other[name])] == []


def read_directory_files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def strip_timings(results):
    return [{key: run[key] for key in run if key != "seconds"} for run in results["runs"]]


class SimulatedKill(BaseException):
    pass


class KillAtEachStage(Progress):
    """Stops once in every stage of a task: at an edit's start, or in training's last step."""

    def __init__(self):
        self.stopped_in = []

    def stage_advanced(self, stage, done, total):
        if stage not in self.stopped_in and done in (0, total):
            self.stopped_in.append(stage)
            raise SimulatedKill


def encode_pixels(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, kind)
    return file.getvalue()


def write_shard(path, images, named=True, **columns):
    table = {
        "img": [{"bytes": encode_pixels(pixels), "path": None} for pixels in images.pixels],
        "label": images.labels.tolist(),
    }
    features = {"info": {"features": {"label": {"names": images.classes}}}}
    metadata = {"huggingface": json.dumps(features)} if named else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table | columns, metadata=metadata), path)


def write_shards(folder, dataset):
    write_shard(folder / "train-00000-of-00001.parquet", dataset.train)
    write_shard(folder / "test-00000-of-00001.parquet", dataset.test)
    return folder


def write_photos(folder, names, per_class=12, seed=0, rename=str, suffix=".png"):
    """`shapes` as class folders."""
    for name in names:
        (class_directory := folder / rename(name)).mkdir(parents=True, exist_ok=True)
        pixels = make_images(name, per_class, 100 * seed + CLASS_NAMES.index(name)).pixels
        for index, image in enumerate(pixels):
            Image.fromarray(image.numpy()).save(class_directory / f"{name}{seed}-{index}{suffix}")
    return folder


def create_photo_model(model, photos, method="frozen", settings=(), addons=(), **options):
    """A first `learn`, on a tiny random backbone that needs no download."""
    tiny = get_quick_settings(method)
    if not (tiny | dict(settings)).get("pretrained"):
        tiny["photo_size"] = 16
    if "memory" in tiny:
        tiny["held_out"] = 0.2
    unused_keys = QUICK_SETTINGS.keys() - tiny.keys()  # so that one call serves every method
    tiny |= {key: value for key, value in dict(settings).items() if key not in unused_keys}
    return load_photo_model(model).learn(
        photos, method=method, addons=addons, recipe="fast", settings=tiny, **options
    )


def load_photo_model(model):
    return PhotoModel(model, device="cpu", precision="float32")


def get_skip_reasons(result):
    return {Path(each["path"]).name: each["reason"] for each in result["skipped"]}
