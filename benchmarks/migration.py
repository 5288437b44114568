"""The accuracy of `import`, and how `predict --report`, `import` and `rebuild` scale.

python benchmarks/migration.py DATA accuracy|scale     DATA holds train/ and test/ by class
"""

import argparse
import random
import resource
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from timm.data import create_transform, resolve_model_data_config

import everlearn
from everlearn import PhotoModel

BACKBONE = "resnet18.a1_in1k"
PHOTOS_PER_CLASS = 10
# Small random networks, so that their constant time for each photo hides no other growth.
TINY_TIMM_NETWORK = "test_resnet"
TINY_SETTINGS = {"backbone": "mini", "pretrained": False, "photo_size": 32}


def copy_photos(paths, directory, is_labelled=True):
    for path in paths:
        parent = directory / path.parent.name if is_labelled else directory
        parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, parent / f"{path.parent.name}@{path.name}")
    return directory


@torch.no_grad()
def write_checkpoint(paths, file):
    """Fit a linear head to the photos `paths`, with timm and scikit-learn alone."""
    network = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    transform = create_transform(**resolve_model_data_config(network))
    features = [network(transform(Image.open(path).convert("RGB"))[None]) for path in paths]
    labels = [path.parent.name for path in paths]
    head = LogisticRegression(alpha=0.1, max_iter=1000).fit(torch.cat(features).numpy(), labels)
    state_dict = network.state_dict()
    state_dict["fc.weight"] = torch.tensor(head.coef_).float()
    state_dict["fc.bias"] = torch.tensor(head.intercept_).float()
    torch.save({"arch": BACKBONE, "classes": head.classes_.tolist(), "model": state_dict}, file)


def measure_accuracy(data, scratch, seed):
    """Two thirds of the classes are imported or learned, and then the others are learned."""
    generator = random.Random(seed)
    directories = sorted((data / "train").iterdir())
    generator.shuffle(directories)
    head_photos = []
    first_photos = []
    later_photos = []
    for index, directory in enumerate(directories):
        paths = sorted(directory.iterdir())
        generator.shuffle(paths)
        if index < 2 * len(directories) // 3:
            first_photos += paths[:PHOTOS_PER_CLASS]
            head_photos += paths[PHOTOS_PER_CLASS : 2 * PHOTOS_PER_CLASS]
        else:
            later_photos += paths[:PHOTOS_PER_CLASS]
    write_checkpoint(head_photos, scratch / "checkpoint.pt")

    imported = PhotoModel(scratch / "imported")
    unlabelled = copy_photos(first_photos, scratch / "unlabelled", is_labelled=False)
    result = imported.import_checkpoint(scratch / "checkpoint.pt", unlabelled)
    label_accuracy = statistics.fmean(
        photo["source"].startswith(f"{photo['label']}@") for photo in imported.list_photos()
    )
    print(
        f"a head of {len(head_photos)} photos labels {label_accuracy:.1%} of {len(first_photos)} "
        f"others correctly; classes with no photo: {result['missing']}"
    )
    labelled = PhotoModel(scratch / "labelled")
    labelled.learn(copy_photos(first_photos, scratch / "first"), settings={"backbone": BACKBONE})
    later = copy_photos(later_photos, scratch / "later")
    for name, model in (("imported", imported), ("labelled", labelled)):
        model.learn(later, max_drop=100)
        # Unlike `evaluate`, this counts the photos of a missing class as errors.
        accuracy = statistics.fmean(
            prediction["label"] == Path(prediction["path"]).parent.name
            for prediction in model.predict(data / "test")
        )
        print(f"{name}: {100 * accuracy:.2f}% on {len(model.classes)} classes")


def run_command(command, photos):
    """Run `command` on the directory `photos`, beside which its model and checkpoint are."""
    model = PhotoModel(photos.with_suffix(".model"))
    out = tempfile.mkdtemp(dir=photos.parent)
    if command == "predict --report":
        model.predict(photos, report=photos.with_suffix(".html"), min_confidence=1)
    elif command == "rebuild":
        model.rebuild(photos, backbone=TINY_SETTINGS["backbone"], out=out)
    else:
        checkpoint = photos.with_name(f"{TINY_TIMM_NETWORK}.pt")
        PhotoModel(out).import_checkpoint(checkpoint, photos, settings={"frozen.close_up": False})


def time_command(command, directories):
    """Return the CPU seconds and the peak megabytes for each of `directories`, after a warm-up."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    run_command(command, directories[0])
    measurements = []
    for directory in directories:
        start_time = time.process_time()
        run_command(command, directory)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        measurements.append((time.process_time() - start_time, peak))
    return measurements


def measure_scale(data, scratch):
    paths = sorted(data.glob("train/*/*"))
    directories = [copy_photos(paths[::10], scratch / "few"), copy_photos(paths, scratch / "many")]
    for directory in directories:
        model = PhotoModel(directory.with_suffix(".model"))
        model.learn(directory, recipe="fast", settings=TINY_SETTINGS)
    network = timm.create_model(TINY_TIMM_NETWORK, num_classes=len(model.classes))
    torch.save(network.state_dict(), scratch / f"{TINY_TIMM_NETWORK}.pt")
    for command in ("predict --report", "import", "rebuild"):
        with ProcessPoolExecutor(1) as pool:
            few, many = pool.submit(time_command, command, directories).result()
        print(
            f"{command}: {few[0]:.1f} s and {few[1]:.0f} MB for {len(paths[::10])} photos; "
            f"{many[0] / few[0]:.1f}x the time and {many[1]:.0f} MB for {len(paths)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["accuracy", "scale"])
    parser.add_argument("--seed", type=int, default=0, help="of the classes and photos drawn")
    options = parser.parse_args()
    everlearn.configure_allocator()  # as the command line does
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "accuracy":
            measure_accuracy(options.data, Path(scratch), options.seed)
        else:
            measure_scale(options.data, Path(scratch))


if __name__ == "__main__":
    main()
