"""The figure of each exit's accuracy, confidence and share of the images, by task."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from everlearn.reporting.curves import MARKERS, create_panels, wrap_label
from everlearn.reporting.groups import RunGroup
from everlearn.reporting.tables import describe_view
from everlearn.storage import Json

_SHARE_BUDGET = 0.75
_Y_LABELS = (
    "last accuracy (%)",
    "confidence when correct (%)",
    f"share at budget {_SHARE_BUDGET} (%)",
)


def draw_exits_by_task(groups: Sequence[RunGroup]) -> Figure | None:
    """Return a row of three panels for each view with exits in `groups`; None without any."""
    views_by_title = {}
    for group in groups:
        for key, views in group.get_all_views().items():
            is_recorded = all("test_chosen_curve" in view for view in views)
            if is_recorded and not key.startswith(("base", "control")):  # the same early exits
                title = f"{group.name}, {describe_view(key)}" if key else group.name
                views_by_title[title] = views
    if not views_by_title:
        return None

    columns = len(_Y_LABELS)
    figure, panels = create_panels(columns * len(views_by_title), columns, 3.7, 2.9)
    for index, (title, views) in enumerate(views_by_title.items()):
        row = panels[columns * index : columns * (index + 1)]
        _draw_row(row, views)
        row[1].set_title(wrap_label(title, 60), fontsize=10)
        for axes, y_label in zip(row, _Y_LABELS, strict=True):
            axes.set(xlabel="task, oldest first", ylabel=y_label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _draw_row(panels: Sequence[Axes], views: Sequence[Json]) -> None:
    accuracy_axes, confidence_axes, share_axes = panels
    # Each array is (run, exit, task). A confidence is NaN where no image is correct.
    accuracies = [[scores["accuracy_by_task"][-1] for scores in view["by_exit"]] for view in views]
    confidences = [
        [scores["correct_confidence_by_task"] for scores in view["by_exit"]] for view in views
    ]
    shares = [
        np.transpose(point["exit_shares_by_task"])
        for view in views
        for point in view["exits"]
        if point["budget"] == _SHARE_BUDGET
    ]
    lines = _draw_exit_lines(accuracy_axes, np.mean(accuracies, 0))
    mean_confidences = np.ma.masked_invalid(np.array(confidences, dtype=float)).mean(0)
    _draw_exit_lines(confidence_axes, 100 * mean_confidences.filled(np.nan))

    mean_shares = np.mean(shares, 0)
    tasks = np.arange(mean_shares.shape[1]) + 1
    bottoms = mean_shares.cumsum(0) - mean_shares
    for line, heights, bottom in zip(lines, mean_shares, bottoms, strict=True):
        share_axes.bar(
            tasks, heights, bottom=bottom, color=line.get_color(), edgecolor="white", linewidth=0.3
        )
    share_axes.set_ylim(0, 100)
    labels = [*(f"exit {number}" for number in range(1, len(lines))), "last"]
    # The entries are reversed, so that they have the order of the stacked bars.
    share_axes.legend(
        lines[::-1],
        labels[::-1],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize=8,
    )


def _draw_exit_lines(axes: Axes, values: np.ndarray) -> list[Line2D]:
    """Draw a line for each row of `values` (exit, task). A deeper exit is darker."""
    exit_count, task_count = values.shape
    colors = colormaps["viridis"](np.linspace(0.9, 0, exit_count))
    tasks = np.arange(task_count) + 1
    lines = []
    for index, (row, color) in enumerate(zip(values, colors, strict=True)):
        marker = MARKERS[index % len(MARKERS)]
        lines += axes.plot(tasks, row, color=color, marker=marker, markersize=4, linewidth=1.2)
    axes.set_xlim(0.5, task_count + 0.5)
    axes.grid(alpha=0.3)
    return lines
