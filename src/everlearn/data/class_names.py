"""Converting between class names and class indices."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from everlearn_runtime.files import normalize_unicode


def index_class_names(
    names: Sequence[str], sort_key: Callable[[str], Any] = str
) -> tuple[list[int], tuple[str, ...]]:
    """Return the class index of each of `names`, and the distinct names sorted by `sort_key`."""
    classes = tuple(sorted(dict.fromkeys(names), key=sort_key))
    indices = {name: index for index, name in enumerate(classes)}
    return [indices[name] for name in names], classes


def disambiguate_class_names(names: Sequence[str]) -> list[str]:
    """Return `names` with its index after each repeated one. ImageNet has "crane" twice."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def normalize_class_names(names: Sequence[str]) -> list[str]:
    """Return `names`, which may be a single string, as a list in NFC."""
    if isinstance(names, str):
        names = [names]
    return [normalize_unicode(name) for name in names]
