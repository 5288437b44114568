"""The accuracy of `frozen`'s last exit on several backbones, on held-out clusters of photos.

python benchmarks/backbones.py DATA [BACKBONE...]     DATA holds train/ with class directories
"""

import argparse
import time
from pathlib import Path

import numpy as np
import timm
import torch
from scipy.cluster.hierarchy import fcluster, ward
from torch.nn import functional as F

import everlearn
from everlearn.methods.frozen.discriminant import solve_discriminant
from everlearn.nn.backbones.timm_backbone import TimmBackbone, infer_layout
from everlearn_runtime.decoding.decode import Preprocess, decode_image

BACKBONES = (
    "convnext_tiny.fb_in22k",
    "vit_small_patch16_224.augreg_in21k",
    "vit_small_patch14_reg4_dinov2.lvd142m",
)
SIDE = 224
PHOTO_STRIDE = 4
FOLD_COUNT = 4
BATCH_SIZE = 4


@torch.no_grad()
def extract_features(name, paths):
    """Return the L2-normalized features of `paths` at `SIDE` pixels."""
    options = {"img_size": SIDE} if name.startswith("vit") else {}
    model = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
    backbone = TimmBackbone(infer_layout(model, torch.rand(1, 3, SIDE, SIDE)), model).eval()
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    preprocess = Preprocess((SIDE, SIDE), crop=0.875)
    pixels = torch.from_numpy(np.stack([decode_image(path, preprocess) for path in paths]))
    start = time.process_time()
    features = [
        backbone.forward_intermediates(((batch - mean) / std).permute(0, 3, 1, 2))[-1]
        for batch in pixels.split(BATCH_SIZE)
    ]
    print(f"{name}: {1000 * (time.process_time() - start) / len(paths):.0f} CPU ms a photo")
    return F.normalize(torch.cat(features).double())


def assign_folds(features, labels):
    """Return each photo's fold. Each cluster of near-duplicates is in one fold."""
    folds = torch.empty_like(labels)
    for label in labels.unique():
        clusters = fcluster(ward(features[labels == label].numpy()), FOLD_COUNT, "maxclust")
        folds[labels == label] = (torch.from_numpy(clusters).long() + label) % FOLD_COUNT
    return folds


def cross_validate(features, labels, folds):
    """Return the accuracy in percent."""
    correct_count = 0
    for fold in folds.unique():
        vectors = features[folds != fold]
        classes, indices = labels[folds != fold].unique(return_inverse=True)
        means = torch.stack([vectors[indices == index].mean(0) for index in range(len(classes))])
        residuals = vectors - means[indices]
        solution = solve_discriminant(
            means, residuals.T @ residuals, len(vectors) - len(classes), shrinkage=0.1
        )
        predicted = classes[solution.compute_logits(features[folds == fold]).argmax(1)]
        correct_count += int((predicted == labels[folds == fold]).sum())
    return 100 * correct_count / len(labels)


def print_accuracies(features_by_name, labels):
    """The clusters come from all backbones together, so that they favor none."""
    concatenated = F.normalize(torch.cat(list(features_by_name.values()), 1))
    folds = assign_folds(concatenated, labels)
    for name, features in {**features_by_name, "all, concatenated": concatenated}.items():
        print(f"{name}: {cross_validate(features, labels, folds):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("backbones", nargs="*", default=BACKBONES)
    options = parser.parse_args()
    everlearn.configure_allocator()
    paths = sorted((options.data / "train").glob("*/*"))[::PHOTO_STRIDE]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    features = {name: extract_features(name, paths) for name in options.backbones}
    print_accuracies(features, torch.from_numpy(labels))


if __name__ == "__main__":
    main()
