"""Line figures with one panel for each split and metric, readable in greyscale."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from everlearn.reporting.groups import RunGroup, group_by_split
from everlearn.text import escape_control_characters

# The numbers of markers and line styles are coprime, so 33 methods differ without their colours.
MARKERS = "os^DvP*X<>h"
_LINE_STYLES = ("-", "--", "-.")
_COLORS = [colormaps["tab10"](index) for index in range(10)]
_BAND_ALPHA = 0.12
_MAX_EXPLICIT_TICKS = 12
_MAX_PANEL_COLUMNS = 3
# Sizes in inches, for text of `_LEGEND_FONT_SIZE` points.
_LEGEND_FONT_SIZE = 9
_CHARACTER_WIDTH = 0.08
_LEGEND_HANDLE_WIDTH = 0.9
_LEGEND_LINE_HEIGHT = 0.21


class Curve(NamedTuple):
    """One line of a group.

    Attributes:
        x: The x coordinates.
        y_by_run: Each run's y coordinates. The line is their mean.
        view_label: For a paired view, such as "without DLC", the end of its legend entry.
    """

    x: Sequence[float]
    y_by_run: Sequence[Sequence[float]]
    view_label: str = ""


CurveGetter = Callable[[RunGroup], list[Curve]]


def create_panels(
    count: int, columns: int, width: float, height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` panels of `width` x `height` inches, `columns` in a row."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def wrap_label(label: str, width: int) -> str:
    """Escape the user's text `label`, and wrap it at `width` characters."""
    return textwrap.fill(escape_control_characters(label), width)


def draw_curves(
    groups: Sequence[RunGroup], x_label: str, metrics: Mapping[str, CurveGetter]
) -> Figure | None:
    """Return a figure of the curves of `groups`, or None if they have none.

    Args:
        groups: All groups of the report, so that a method has one style in every figure.
        x_label: The label of the x axes.
        metrics: By the label of its y axis, a function that returns the curves of a group.
    """
    method_names = list(dict.fromkeys(group.method_name for group in groups))
    panel_contents = []
    for split_name, split_groups in group_by_split(groups).items():
        for y_label, get_curves in metrics.items():
            curves = [(group, curve) for group in split_groups for curve in get_curves(group)]
            if curves:
                panel_contents.append((split_name, y_label, curves))
    if not panel_contents:
        return None

    columns = len(metrics) if len(metrics) > 1 else _MAX_PANEL_COLUMNS
    size = (7.2, 4.2) if len(panel_contents) == 1 else (4.0, 3.4)
    figure, panels = create_panels(len(panel_contents), columns, *size)
    handles: dict[str, Artist] = {}
    has_band = False
    for axes, (split_name, y_label, curves) in zip(panels, panel_contents, strict=True):
        for group, curve in curves:
            label = ", ".join(filter(None, [group.method_name, curve.view_label]))
            handles[label] = _draw_curve(axes, curve, method_names.index(group.method_name))
            has_band = has_band or len(curve.y_by_run) > 1
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_title(wrap_label(split_name, 42), fontsize=10)
        axes.grid(alpha=0.3)
        _set_x_ticks(axes, {x for _, curve in curves for x in curve.x})
    if has_band:
        handles["± 1 standard deviation"] = Patch(color="black", alpha=_BAND_ALPHA, linewidth=0)
    _add_legend(figure, handles)
    return figure


def _draw_curve(axes: Axes, curve: Curve, style_index: int) -> Line2D:
    color = _COLORS[style_index % len(_COLORS)]
    style: dict[str, Any] = {
        "color": color,
        "marker": MARKERS[style_index % len(MARKERS)],
        "markersize": 5.5,
        "markevery": math.ceil(len(curve.x) / 20),
        "linestyle": _LINE_STYLES[style_index % len(_LINE_STYLES)],
    }
    if curve.view_label:
        style |= {"linestyle": ":", "markerfacecolor": "white"}
    values = np.array(curve.y_by_run, dtype=float)
    mean = values.mean(0)
    (line,) = axes.plot(curve.x, mean, **style)
    if len(values) > 1:
        std = values.std(0, ddof=1)
        axes.fill_between(
            curve.x, mean - std, mean + std, color=color, alpha=_BAND_ALPHA, linewidth=0
        )
    return line


def _set_x_ticks(axes: Axes, x_values: set[float]) -> None:
    """Put integer ticks on an axis of counts: at the data points, if their labels fit."""
    if not all(isinstance(x, int) for x in x_values):
        return
    ticks = sorted(x_values)
    min_gap = (ticks[-1] - ticks[0]) / _MAX_EXPLICIT_TICKS
    if all(np.diff(ticks) >= min_gap):
        axes.set_xticks(ticks)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend below the panels, and enlarge `figure` so that every entry fits."""
    width, height = figure.get_size_inches()
    max_characters = int((width - _LEGEND_HANDLE_WIDTH) / _CHARACTER_WIDTH)
    labels = [wrap_label(label, max_characters) for label in handles]
    longest_line = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, int(width / (longest_line * _CHARACTER_WIDTH + _LEGEND_HANDLE_WIDTH)))
    line_count = math.ceil(sum(len(label.splitlines()) for label in labels) / columns)
    figure.set_size_inches(width, height + line_count * _LEGEND_LINE_HEIGHT)
    figure.legend(
        list(handles.values()),
        labels,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=_LEGEND_FONT_SIZE,
        handlelength=4,
    )
