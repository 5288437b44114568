"""The description of a published experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Split(NamedTuple):
    data: str
    base: int
    inc: int


class Figure(NamedTuple):
    """One number: where results.json has ours, and the published one."""

    label: str
    view: str | None
    measure: str | float  # "average", "last", a key of `SIZE_MEASURES`, or a compute budget
    published: float | None = None
    best_of: Sequence[str] = ()  # rows, of which the one with the highest average accuracy counts


@dataclass(frozen=True)
class Row:
    split: Split
    method: str
    addons: Sequence[str]
    figures: Sequence[Figure]
    variant: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    paper_settings: Mapping[str, Any] = field(default_factory=dict)  # only under that recipe
    caveat: str = ""  # why the row is not like for like
    notes: Sequence[str] = ()  # what is assumed where the paper is silent
    doubled: bool = False  # whether it trains for the epochs of both of DLC's phases

    @property
    def name(self) -> str:
        data, base, inc = self.split
        parts = data, f"b{base}inc{inc}", "+".join([self.method, *self.addons]), self.variant
        return "-".join(filter(None, parts))


class Study(NamedTuple):
    title: str
    rows: Sequence[Row]
    analyse: bool = False


CIFAR_B10 = Split("cifar100", 10, 10)


def make_score_figures(
    label: str = "", view: str | None = None, published: str = ""
) -> list[Figure]:
    """Return the average and last accuracy of `view`. `published` is "AVERAGE/LAST", or empty."""
    values = [float(value) for value in published.split("/")] if published else [None, None]
    pairs = zip(("average", "last"), values, strict=True)
    return [Figure(f"{label} {measure}".strip(), view, measure, value) for measure, value in pairs]
