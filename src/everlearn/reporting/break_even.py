"""The compute at which a network with early exits is as accurate as the plain network."""

from collections.abc import Sequence
from statistics import fmean

from everlearn.reporting.groups import RunGroup, find_protocol_differences
from everlearn.storage import Json


def find_plain_group(group: RunGroup, groups: Sequence[RunGroup]) -> RunGroup | None:
    """Return the one of `groups` that is `group` without its early exits, if there is one.

    It has the same method, other add-ons, split and protocol. Of several, it is the one that
    differs in the fewest settings.
    """
    if "exits" not in group.settings["addons"]:
        return None
    other_addons = set(group.settings["addons"]) - {"exits"}
    candidates = [
        other
        for other in groups
        if other.settings["method"] == group.settings["method"]
        and set(other.settings["addons"]) == other_addons
        and other.split == group.split
        and not find_protocol_differences([group, other])
    ]

    def count_differences(other: RunGroup) -> int:
        return sum(value != group.settings.get(key) for key, value in other.settings.items())

    return min(candidates, key=count_differences, default=None)


def get_plain_accuracies(plain_group: RunGroup, view_key: str) -> list[float]:
    """Return each plain run's last accuracy with the classifier of the view `view_key`."""
    key = view_key.removesuffix("_without_tlc").replace("nearest_mean", "nme")
    plain_views = plain_group.get_views()
    uncorrected_key = "base_without_tlc" if "base" in plain_views else "without_tlc"
    if view_key == uncorrected_key and "trained_heads" in plain_views:
        key = "trained_heads"  # that view lacks the drift correction too
    return [(run.get(key) or run)["last"] for run in plain_group.runs]


def find_break_even_cost(views: Sequence[Json], curve_key: str, accuracy: float) -> float | None:
    """Return the least cost at which the mean curve of `views` reaches `accuracy`, or None.

    Args:
        views: The scores of each run.
        curve_key: The key of their (cost, accuracy) points. Nothing is interpolated.
        accuracy: The accuracy to reach.
    """
    costs = []
    for points in zip(*(view[curve_key] for view in views), strict=True):
        if fmean(point[1] for point in points) >= accuracy:
            costs.append(fmean(point[0] for point in points))
    return min(costs, default=None)
