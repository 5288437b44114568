"""The figures of a report. A curve is a mean over runs, and a matrix is from the first run."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from everlearn.reporting.break_even import find_plain_group
from everlearn.reporting.curves import Curve, create_panels, draw_curves, wrap_label
from everlearn.reporting.dlc_plots import draw_dlc_bars
from everlearn.reporting.exit_plots import draw_exits_by_task
from everlearn.reporting.groups import RunGroup
from everlearn.reporting.metrics import count_feature_parameters
from everlearn.reporting.tables import VIEW_LABELS
from everlearn.storage import Json

_MAX_MATRIX_SIZE = 400  # with more classes, each row and column covers several
_MIN_SIZE_RATIO = 1.01  # below it, the models count as equally large
_CLASSES_LABEL = "classes seen"


class Plot(NamedTuple):
    """A figure, with the stem of its file names and its heading on the page."""

    name: str
    title: str
    figure: Figure


def _get_accuracy_curves(group: RunGroup) -> list[Curve]:
    class_counts = group.split.class_counts
    curves = [Curve(class_counts, [run["accuracy"] for run in group.runs])]
    base_views = group.get_views().get("base")
    if base_views:
        accuracies = [view["accuracy"] for view in base_views]
        curves.append(Curve(class_counts, accuracies, VIEW_LABELS["base"]))
    return curves


def _draw_accuracy(groups: Sequence[RunGroup]) -> Figure | None:
    return draw_curves(groups, _CLASSES_LABEL, {"top-1 accuracy (%)": _get_accuracy_curves})


def _get_growth_curves(key: str, scale: float, group: RunGroup) -> list[Curve]:
    series = [run["analysis"][key] for run in group.runs]
    if any(None in values for values in series):
        return []
    return [Curve(group.split.class_counts, (scale * np.array(series)).tolist())]


def _draw_growth(groups: Sequence[RunGroup]) -> Figure | None:
    metrics = {
        "parameters (millions)": partial(_get_growth_curves, "parameters", 1e-6),
        "multiply-adds (millions)": partial(_get_growth_curves, "macs", 1e-6),
    }
    if any(group.first_run["analysis"]["latency"][-1] for group in groups):
        metrics["latency for one image (ms)"] = partial(_get_growth_curves, "latency", 1e3)
    figure = draw_curves(groups, _CLASSES_LABEL, metrics)
    if figure:
        for axes in figure.axes:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return figure


def _get_size_points(key: str, group: RunGroup) -> list[Curve]:
    if "head_parameters" not in group.first_run:
        return []
    size = count_feature_parameters(group.first_run) / 1e6
    points = [Curve([size], [[fmean(run[key] for run in group.runs)]])]
    base_views = group.get_views().get("base")
    if base_views:
        accuracy = fmean(view[key] for view in base_views)
        size = group.first_run["backbone_parameters"] / 1e6
        points.append(Curve([size], [[accuracy]], VIEW_LABELS["base"]))
    return points


def _draw_size(groups: Sequence[RunGroup]) -> Figure | None:
    sizes = [point.x[0] for group in groups for point in _get_size_points("last", group)]
    if not sizes or max(sizes) < _MIN_SIZE_RATIO * min(sizes):
        return None
    metrics = {f"{key} accuracy (%)": partial(_get_size_points, key) for key in ("average", "last")}
    return draw_curves(groups, "parameters without heads (millions)", metrics)


def _get_compute_curves(groups: Sequence[RunGroup], group: RunGroup) -> list[Curve]:
    """Return the curves of `group`; for the plain counterpart of one of `groups`, one point."""
    if "curve" not in group.first_run:
        if not any(find_plain_group(other, groups) is group for other in groups):
            return []
        cost = group.first_run["macs"] / group.first_run["plain_macs"]
        return [Curve([cost], [[fmean(run["last"] for run in group.runs)]])]
    curves = [_make_compute_curve(group.runs, "")]
    uncorrected_views = group.get_views().get("without_tlc")
    if uncorrected_views:
        curves.append(_make_compute_curve(uncorrected_views, VIEW_LABELS["without_tlc"]))
    return curves


def _make_compute_curve(views: Sequence[Json], view_label: str) -> Curve:
    costs, accuracies = np.array([view["curve"] for view in views]).transpose(2, 0, 1)
    return Curve(costs.mean(0).tolist(), accuracies.tolist(), view_label)


def _draw_compute(groups: Sequence[RunGroup]) -> Figure | None:
    x_label = "fraction of the plain network's multiply-adds"
    return draw_curves(groups, x_label, {"last accuracy (%)": partial(_get_compute_curves, groups)})


def _get_drift_curves(group: RunGroup) -> list[Curve]:
    last_drifts = [run["analysis"]["drift"][-1] for run in group.runs]
    if not all(last_drifts):
        return []
    distances = [drift["test"]["blocks"] for drift in last_drifts]
    return [Curve(range(1, len(distances[0]) + 1), distances)]


def _draw_drift(groups: Sequence[RunGroup]) -> Figure | None:
    return draw_curves(groups, "block", {"distance / old feature norm": _get_drift_curves})


def _draw_matrices(
    matrices: Mapping[str, np.ndarray], x_label: str, y_label: str, color_label: str
) -> Figure | None:
    """Draw a panel for each of `matrices`, by title. Their values are from 0 to 1."""
    if not matrices:
        return None
    figure, panels = create_panels(len(matrices), 4, 3.0, 2.9)
    for axes, (title, matrix) in zip(panels, matrices.items(), strict=True):
        row_count, column_count = matrix.shape
        extent = (0.5, column_count + 0.5, row_count + 0.5, 0.5)
        image = axes.imshow(
            matrix, vmin=0, vmax=1, cmap="Blues", extent=extent, interpolation="nearest"
        )
        axes.set_title(wrap_label(title, 30), fontsize=9)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(integer=True, nbins=5)
    shrink = min(0.8, 2.4 / figure.get_figheight())
    figure.colorbar(image, ax=panels, shrink=shrink, label=color_label)
    return figure


def _compute_confusion_matrix(view: Json, class_count: int) -> np.ndarray:
    """Return the square root of the row-normalized confusion matrix of `view`."""
    size = min(class_count, _MAX_MATRIX_SIZE)
    true_labels, predicted_labels, counts = np.array(view["confusion"]).T
    matrix = np.zeros((size, size))
    indices = (true_labels * size // class_count, predicted_labels * size // class_count)
    np.add.at(matrix, indices, counts)
    return np.sqrt(matrix / matrix.sum(1, keepdims=True).clip(min=1))


def _draw_confusion(groups: Sequence[RunGroup]) -> Figure | None:
    matrices = {}
    for group in groups:
        run = group.first_run
        class_count = group.split.class_counts[-1]
        if "base" in run:
            title = f"{group.name}, {VIEW_LABELS['base']}"
            matrices[title] = _compute_confusion_matrix(run["base"], class_count)
        matrices[group.name] = _compute_confusion_matrix(run, class_count)
    return _draw_matrices(matrices, "predicted class", "true class", "√(fraction of the row)")


def _draw_gates(groups: Sequence[RunGroup]) -> Figure | None:
    matrices = {}
    for group in groups:
        weights = group.first_run["analysis"]["gate"]
        if weights:
            matrices[group.name] = np.array(weights)
    return _draw_matrices(matrices, "adapter", "task of the image", "mean gate weight")


_PLOTS = {
    "accuracy": ("Accuracy on all classes seen, after each task", _draw_accuracy),
    "compute": ("Accuracy against compute", _draw_compute),
    "exits-by-task": (
        "Each exit's accuracy, confidence and share of the images",
        draw_exits_by_task,
    ),
    "dlc": ("DLC against the same run without it", draw_dlc_bars),
    "size": ("Accuracy against parameters", _draw_size),
    "growth": ("Size and cost of the served model, after each task", _draw_growth),
    "confusion": ("Confusion after the last task, with classes in training order", _draw_confusion),
    "gate": ("DLC's mean gate weights", _draw_gates),
    "drift": ("Drift of the old classes' test features during the last task", _draw_drift),
}
PLOT_NAMES = tuple(_PLOTS)


def build_plots(groups: Sequence[RunGroup]) -> list[Plot]:
    """Return every figure for which any of `groups` has data."""
    plots = []
    for name, (title, draw_figure) in _PLOTS.items():
        figure = draw_figure(groups)
        if figure:
            plots.append(Plot(name, title, figure))
    return plots
