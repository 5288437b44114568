"""Renaming, merging and retiring the classes of a model directory.

Names are checked against the manifest before the model is loaded, and a rename needs no more.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

from pydantic import TypeAdapter, ValidationError

from everlearn.data.class_names import normalize_class_names
from everlearn.storage import Json, ModelStore, PathLike
from everlearn.storage.output_labels import OutputLabels
from everlearn_runtime.files import normalize_unicode

if TYPE_CHECKING:
    from everlearn.photos.model import PhotoModel


class ClassChange(TypedDict):
    """A model after a change of its classes.

    Attributes:
        version: The number of the new version.
        classes: Its class names.
    """

    version: int
    classes: list[str]


def rename_class(model: PathLike, old: str, new: str) -> ClassChange:
    """Rename a class, as a new version that shares all tensors with its parent.

    Args:
        model: The model directory.
        old: The name of a known class.
        new: A name that no class has.
    """
    old = normalize_unicode(old)
    new = normalize_unicode(new)
    store = ModelStore(model)
    version, labels = _read_labels(store)
    if labels is None:
        photo_model = _load_model(model)
        photo_model.rename(old, new)
        return _describe_model(photo_model)
    labels = labels.rename_class(old, new)
    with store.lock_for_update(version):
        changes = {
            "change": f"renamed {old!r} to {new!r}",
            "notes": {},
            "classes": labels.classes,
            "state": store.read_manifest(version)["state"] | dataclasses.asdict(labels),
        }
        return {"version": store.commit_revision(changes), "classes": list(labels.classes)}


def merge_classes(model: PathLike, names: Sequence[str], into: str) -> ClassChange:
    """Predict one name for several classes, as a new, recalibrated version.

    Args:
        model: The model directory.
        names: The classes to merge.
        into: A new name, or a known class.
    """
    _, labels = _read_labels(ModelStore(model))
    if labels is not None:
        labels.merge_classes(normalize_class_names(names), normalize_unicode(into))
    photo_model = _load_model(model)
    photo_model.merge(names, into)
    return _describe_model(photo_model)


def retire_classes(model: PathLike, names: Sequence[str]) -> ClassChange:
    """Remove classes, as a new version. Earlier versions keep them until they are pruned.

    Args:
        model: The model directory.
        names: The classes to remove. At least one class must remain.
    """
    _, labels = _read_labels(ModelStore(model))
    if labels is not None:
        labels.retire_classes(normalize_class_names(names))
    photo_model = _load_model(model)
    photo_model.retire(names)
    return _describe_model(photo_model)


def _read_labels(store: ModelStore) -> tuple[int, OutputLabels | None]:
    """Return the current version and its labels; None if only loading the model can give them."""
    store.require_version()

    def read_state(version: int) -> tuple[int, Json]:
        return version, store.read_manifest(version)["state"]

    version, state = store.load_current(read_state)
    if "former_names" not in state:  # an earlier release's history is inferred from the network
        return version, None
    try:
        return version, TypeAdapter(OutputLabels).validate_python(state)
    except ValidationError:  # loading reports the damage, with its remedy
        return version, None


def _load_model(model: PathLike) -> PhotoModel:
    from everlearn.photos.model import PhotoModel

    return PhotoModel(model)


def _describe_model(model: PhotoModel) -> ClassChange:
    return {"version": model.learner.version, "classes": list(model.classes)}
