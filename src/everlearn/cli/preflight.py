"""The library's own checks, called before torch is imported so that a usage error is quick.

`PhotoModel` repeats each of them, and it alone gives their warnings. Commands import this module
when they run, since `--help` needs neither NumPy nor Pillow.
"""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from everlearn.config.plan_checks import check_plan_arguments
from everlearn.config.precisions import check_precision
from everlearn.data.listing.label_file import LabelFileOptions
from everlearn.nn.backbones.local_files import find_weights_file
from everlearn.photos.output_kinds import check_photo_output
from everlearn.photos.sources import (
    PhotoSource,
    list_files_to_forget,
    list_sources,
    make_check_source,
)
from everlearn.registry import REGISTRY, load_installed_plugins
from everlearn.storage import ModelStore
from everlearn_runtime.files import find_image_files, resolve_existing_path
from everlearn_runtime.inputs import list_images


def check_model(model: Path, precision: str = "auto", *, may_be_new: bool = False) -> None:
    """Check `precision` and, unless `may_be_new`, that the directory `model` holds a model."""
    check_precision(precision)
    if not may_be_new:
        ModelStore(model).require_version()


def check_plan_options(
    method: str | None,
    addons: Sequence[str] | None,
    recipe: str | None,
    settings: Mapping[str, Any],
) -> None:
    """Call `check_plan_arguments` for a model whose stored or default components may apply."""
    load_installed_plugins()
    component_names = [*REGISTRY["methods"], *REGISTRY["addons"]]
    check_plan_arguments(
        [method] if method else [], addons or [], recipe, settings, component_names
    )


def check_labelled_photos(
    model: Path,
    classes: str | None,
    encoding: str | None,
    path_column: str | None,
    label_column: str | None,
    *,
    photos: Path | None = None,
    labels: Path | None = None,
    check: Path | None = None,
    check_labels: Path | None = None,
) -> None:
    """List a command's labelled photos, and discard the result. The parameters are its options."""
    store = ModelStore(model)
    known_classes: list[str] = store.load_current(
        lambda version: store.read_manifest(version)["classes"] if version else []
    )
    sources = [] if photos is None else [PhotoSource(photos, labels)]
    sources += make_check_source(check, check_labels)
    label_options = LabelFileOptions(encoding, path_column, label_column)
    with warnings.catch_warnings(action="ignore"):
        list_sources(sources, classes, label_options, known_classes)


def check_unlabelled_photos(paths: Sequence[Path], csv: Path | None = None) -> None:
    """Check that `paths` contain a photo, and that their predictions may be written to `csv`."""
    check_output(csv, ".csv", [image.name for image in list_images(paths)])


def check_photos_to_forget(paths: Sequence[Path]) -> None:
    """Check that each of `paths` exists."""
    list_files_to_forget(paths)


def check_checkpoint(checkpoint: Path, photos: Path) -> None:
    """Check that the weights `checkpoint` and the directory `photos` exist."""
    find_image_files(resolve_existing_path(photos))
    find_weights_file(resolve_existing_path(checkpoint))


def check_output(path: Path | None, kind: str, inputs: Sequence[Path | str | None]) -> None:
    """Call `check_photo_output` if `path` is given."""
    if path is not None:
        check_photo_output(path, kind, inputs)
