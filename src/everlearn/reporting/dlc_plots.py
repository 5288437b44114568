"""The bar chart of DLC against its paired baselines."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from everlearn.reporting.cells import compute_statistic
from everlearn.reporting.curves import create_panels, wrap_label
from everlearn.reporting.groups import RunGroup
from everlearn.reporting.tables import VIEW_LABELS

# The label and the color of each view's bar, in order. The key of the served view is empty.
_BARS = {
    "base": (VIEW_LABELS["base"], "#d9d9d9"),
    "control": (VIEW_LABELS["control"], "#85b6d9"),
    "": ("with DLC", "#1f5f99"),
}
_BAR_INCHES = 0.22


def draw_dlc_bars(groups: Sequence[RunGroup]) -> Figure | None:
    """Return the average and last accuracy of the `groups` with DLC; None without any."""
    dlc_groups = [group for group in groups if "base" in group.get_views()]
    if not dlc_groups:
        return None
    height = 1.2 + _BAR_INCHES * (len(_BARS) + 1) * len(dlc_groups)
    figure, panels = create_panels(2, 2, 5.0, height)
    for axes, key in zip(panels, ("average", "last"), strict=True):
        _draw_bars(axes, dlc_groups, key)
    names = [wrap_label(group.name, 40) for group in dlc_groups]
    panels[0].set_yticks(range(len(names)), names, fontsize=9)
    panels[1].set_yticks([])
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(_BARS), frameon=False)
    return figure


def _draw_bars(axes: Axes, groups: Sequence[RunGroup], metric: str) -> None:
    views_by_group = [group.get_all_views() for group in groups]
    keys = [key for key in _BARS if any(key in views for views in views_by_group)]
    thickness = 1 / (len(keys) + 1)
    for bar_index, key in enumerate(keys):
        positions = []
        means = []
        deviations = []
        for group_index, views in enumerate(views_by_group):
            if key in views:
                statistic = compute_statistic(view[metric] for view in views[key])
                positions.append(group_index + thickness * (bar_index - (len(keys) - 1) / 2))
                means.append(statistic["mean"] or 0)
                deviations.append(statistic["std"] or 0)
        label, color = _BARS[key]
        bars = axes.barh(positions, means, thickness, xerr=deviations, color=color, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.margins(x=0.12)
    axes.set(xlabel=f"{metric} accuracy (%)", ylim=(len(groups) - 0.5, -0.5))
