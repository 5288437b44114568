"""Every method for a pretrained ViT on one subset of CIFAR-100: accuracy and multiply-adds.

python benchmarks/pretrained.py DATA OUTPUT_DIRECTORY [options]

Each method has its own default schedule, unless --epochs or --batch-size replaces it for all.
Only each row's results.json is kept, as ROW.json.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import timm
from safetensors.torch import save_file

import everlearn

BASELINES = ("simplecil", "fecam", "acil", "fetril", "ranpac", "l2p", "dualprompt", "coda-prompt")
ROWS = {
    "adapted": ("adapted", {}),
    "control": ("adapted", {"adapted.adapt_trunk": False, "adapted.branch_blocks": 0}),
    **{method: (method, {}) for method in ("rsiat", "ease", *BASELINES)},
}
UNTRAINED_ROWS = ("control", "simplecil", "fecam", "acil", "fetril")
TASK_COUNT = 10


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="CIFAR-100, as for everlearn run")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--backbone", default="vit_small_patch16_224.augreg_in21k")
    parser.add_argument("--weights", help="a local weights file, instead of timm's download")
    parser.add_argument("--classes", type=int, default=100, help="the first classes by name")
    parser.add_argument("--train-images", type=int, default=500, help="of each class")
    parser.add_argument("--test-images", type=int, default=100, help="of each class")
    parser.add_argument("--resolution", type=int, default=224, help="a multiple of the patch size")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="auto")
    return parser.parse_args()


def load_subset(arguments):
    """Return the first images of the first classes."""
    dataset = everlearn.load_data(arguments.data)
    classes = sorted(dataset.train.classes)[: arguments.classes]
    return everlearn.Dataset(
        dataset.train.select(classes).limit_per_class(arguments.train_images),
        dataset.test.select(classes).limit_per_class(arguments.test_images),
    )


def save_backbone(arguments):
    """Save the ViT with position embeddings for the resolution, and return its directory."""
    side = arguments.resolution
    model = timm.create_model(
        arguments.backbone,
        pretrained=True,
        pretrained_cfg_overlay={"file": arguments.weights, "custom_load": False},
        num_classes=0,
        img_size=side,
    )
    preprocessing = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    config = {
        "architecture": model.pretrained_cfg["architecture"],
        "model_args": {"img_size": side},
        "pretrained_cfg": {"input_size": [3, side, side], **preprocessing},
    }
    directory = arguments.output_directory / f"{arguments.backbone}-{side}"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(weights, directory / "model.safetensors")
    return directory.resolve()


def run_row(row, dataset, backbone_directory, arguments):
    """Return the result of each seed. A row that trains nothing runs only the first seed."""
    method, settings = ROWS[row]
    settings = {"backbone": str(backbone_directory), "resize": "bicubic", **settings}
    is_trained = row not in UNTRAINED_ROWS
    if is_trained and arguments.epochs:
        settings["epochs"] = arguments.epochs
    if is_trained and arguments.batch_size:
        settings["first.batch_size"] = arguments.batch_size
        if method != "ranpac":  # it trains only in the first task
            settings["later.batch_size"] = arguments.batch_size
    with tempfile.TemporaryDirectory(dir=arguments.output_directory) as directory:
        results = everlearn.run(
            dataset,
            directory,
            methods=[method],
            recipe="pretrained",
            settings=settings,
            seeds=arguments.seeds if is_trained else arguments.seeds[:1],
            inc=arguments.classes // TASK_COUNT,
            device=arguments.device,
        )
        shutil.copy(Path(directory, "results.json"), arguments.output_directory / f"{row}.json")
    return results["runs"]


def main():
    arguments = parse_arguments()
    everlearn.configure_allocator()
    dataset = load_subset(arguments)
    backbone_directory = save_backbone(arguments)
    print("| Method | Seeds | Average | Last | Multiply-adds (millions) | Seconds |")
    print("|---|---|---|---|---|---|")
    for row in arguments.rows:
        runs = run_row(row, dataset, backbone_directory, arguments)
        average, last, macs, seconds = (
            fmean(run[key] for run in runs) for key in ("average", "last", "macs", "seconds")
        )
        cells = f"{average:.1f} | {last:.1f} | {macs / 1e6:,.0f} | {seconds:,.0f}"
        print(f"| {row} | {len(runs)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
