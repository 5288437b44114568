"""The studies that `reproduce` runs, and their data sets. Nothing here imports torch."""

from everlearn.benchmark.studies.dlc import DLC_STUDIES
from everlearn.benchmark.studies.exits import EXIT_STUDIES

STUDIES = DLC_STUDIES | EXIT_STUDIES
# Classes, training images a class, and an image's side.
DATASET_SIZES = {
    "cifar100": (100, 500, 32),
    "tiny-imagenet": (200, 500, 64),
    "imagenet100": (100, 1290, 224),
}
