"""Grouping runs that differ only in seed and class order, and checking groups for comparability."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from everlearn.errors import UserError
from everlearn.reporting.defaults import fill_missing_settings, is_default
from everlearn.reporting.metrics import COLLAPSE_THRESHOLD
from everlearn.reporting.splits import Split, name_splits
from everlearn.storage import Json, PathLike, read_json

# The settings of the experimental protocol, with their names in a warning. Any other setting is a
# hyperparameter, which may differ between groups that are ranked against each other.
_PROTOCOL_SETTINGS = {
    "data_hash": "data",
    "validate": "scored split",
    "base": "first task",
    "inc": "later tasks",
    "tasks": "number of tasks",
    "task_sizes": "uneven task sizes",
    "order_seed": "class order",
    "class_order": "explicit class order",
    "recipe": "recipe",
    "backbone": "backbone",
    "pretrained": "pretraining",
    "weights": "pretrained weights",
    "photo_size": "input size",
    "budget": "byte budget",
    "memory": "memory",
    "memory_per_class": "memory per class",
    "quality": "stored images' quality",
    "augment.auto": "AutoAugment",
    "first.epochs": "first.epochs",
    "later.epochs": "epochs",
    "later.most_images": "image limit per stage",
    "later.cropped": "fraction of cropped epochs",
    "mirror": "test-time mirroring",
}
_PER_METHOD_SETTINGS = ("first.epochs", "later.epochs")  # methods have their own defaults
_MEMORY_SETTINGS = ("memory", "memory_per_class", "quality", "exemplars", "held_out")
_ORDER_SETTINGS = ("order_seed", "class_order")


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in seed and class order.

    Attributes:
        name: `method_name`, followed by `split_name` if the runs that were grouped have several.
        method_name: The method and add-ons, and the settings that distinguish the group from
            others of that method on one split.
        split_name: The name of the split.
        runs: The entries of results.json, one for each seed and class order.
        settings: Their shared settings. "order_seed" and "class_order" are lists if they vary.
    """

    name: str
    method_name: str
    split_name: str
    runs: list[Json]
    settings: Json

    @property
    def first_run(self) -> Json:
        return self.runs[0]

    @property
    def split(self) -> Split:
        return Split.from_run(self.first_run)

    @property
    def order_count(self) -> int:
        return len(set(map(_get_class_order, self.runs)))

    def get_views(self) -> dict[str, list[Json]]:
        """Return each run's scores for every additional view, such as "base", by the view's key."""
        views = {}
        for key, value in self.first_run.items():
            is_view = isinstance(value, dict) and "accuracy_by_task" in value
            if is_view and all(key in run for run in self.runs):
                views[key] = [run[key] for run in self.runs]
        return views

    def get_all_views(self) -> dict[str, Sequence[Json]]:
        """As `get_views`, but first with the served view, whose key is empty."""
        return {"": self.runs, **self.get_views()}


def load_results(directories: PathLike | Iterable[PathLike]) -> tuple[list[Json], list[Json]]:
    """Return the finished runs and the failed runs.

    Args:
        directories: Each is a results.json, a directory with one, or a parent of such directories.
    """
    if isinstance(directories, str | os.PathLike):
        directories = [directories]
    paths = []
    for directory in directories:
        paths += [path.resolve() for path in _find_results_files(Path(directory).expanduser())]
    runs = []
    failed = []
    for path in dict.fromkeys(paths):
        document = read_json(path)
        if "runs" not in document:
            raise UserError(f"{path} has no finished runs. Give the output directory of a run.")
        runs += document["runs"]
        failed += document["failed"]
    if not runs:
        raise UserError("There are no finished runs there. Give the output directory of a run.")
    return runs, failed


def _find_results_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    paths = sorted(path.glob("results.json")) or sorted(path.glob("*/results.json"))
    if not paths:
        raise UserError(f"{path} has no results.json. Give the output directory of a run.")
    return paths


def group_runs(runs: Sequence[Json]) -> list[RunGroup]:
    """Group the `runs` that differ only in seed and class order. A repeated run counts once."""
    run_settings = fill_missing_settings([_get_shared_settings(run) for run in runs])
    group_settings: list[Json] = []
    for settings in run_settings:
        if settings not in group_settings:
            group_settings.append(settings)
    members: list[dict[object, Json]] = [{} for _ in group_settings]
    for run, settings in zip(runs, run_settings, strict=True):
        run_key = (run["seed"], _get_class_order(run))
        members[group_settings.index(settings)].setdefault(run_key, run)

    split_names = name_splits(runs)
    keys_by_method = _find_distinguishing_keys(group_settings)
    groups = []
    for settings, runs_by_key in zip(group_settings, members, strict=True):
        group_members = list(runs_by_key.values())
        method_name = _name_method(settings, keys_by_method.get(_format_method(settings), ()))
        split_name = split_names[Split.from_run(group_members[0])]
        name = f"{method_name} on {split_name}" if len(split_names) > 1 else method_name
        orders = {key: _collect_values(group_members, key) for key in _ORDER_SETTINGS}
        groups.append(RunGroup(name, method_name, split_name, group_members, settings | orders))
    return groups


def group_by_split(groups: Iterable[RunGroup]) -> dict[str, list[RunGroup]]:
    """Return `groups` by the name of their split, in order of first appearance."""
    groups_by_split: dict[str, list[RunGroup]] = {}
    for group in groups:
        groups_by_split.setdefault(group.split_name, []).append(group)
    return groups_by_split


def _get_class_order(run: Json) -> tuple[object, ...]:
    return tuple(run["settings"].get(key) for key in _ORDER_SETTINGS)


def _collect_values(runs: Sequence[Json], key: str) -> object:
    """Return the value of the setting `key` in `runs`, or a sorted list if there are several."""
    values = sorted({run["settings"].get(key) for run in runs} - {None})
    if len(values) > 1:
        return values
    return values[0] if values else None


def _get_shared_settings(run: Json) -> Json:
    """Return the settings of `run` that its group shares, in a canonical form."""
    split = Split.from_run(run)
    settings = dict(run["settings"])
    settings["tasks"] = len(split.task_sizes)
    settings["task_sizes"] = list(split.task_sizes) if split.is_uneven else None
    if not run.get("compressed"):
        settings["quality"] = "exact"
    if settings.get("fit", "auto") == "auto":  # the loader records any other choice that it makes
        settings["fit"] = "crop"
    if settings.get("weights_sha256"):  # the hash identifies the weights, and their name does not
        settings["weights"] = settings["weights_sha256"][:12]
    for key in ("seed", "weights_sha256", *_ORDER_SETTINGS):
        settings.pop(key, None)
    return settings


def _format_method(settings: Json) -> str:
    return "+".join([settings["method"], *settings["addons"]])


def _find_distinguishing_keys(all_settings: Sequence[Json]) -> dict[str, set[str]]:
    """Return, by method, the settings in which two of its groups on one split differ."""
    keys_by_method: dict[str, set[str]] = {}
    for first, second in combinations(all_settings, 2):
        method = _format_method(first)
        if method != _format_method(second) or not _have_same_split(first, second):
            continue
        for key in first | second:
            if first.get(key) != second.get(key) and not _is_set_by_recipe(key, first, second):
                keys_by_method.setdefault(method, set()).add(key)
    return keys_by_method


def _have_same_split(first: Json, second: Json) -> bool:
    keys = ["data_hash", "validate", "tasks", "task_sizes", "base"]
    if first["tasks"] > 1:
        keys.append("inc")
    return all(first[key] == second[key] for key in keys)


def _is_set_by_recipe(key: str, first: Json, second: Json) -> bool:
    """Whether two recipes' defaults account for the difference in `key`."""
    if first["recipe"] == second["recipe"]:
        return False
    return is_default(key, first) and is_default(key, second)


def _name_method(settings: Json, keys: Collection[str]) -> str:
    name = _format_method(settings)
    if not keys:
        return name
    sorted_keys = sorted(keys, key=lambda key: ("." in key, key))
    return f"{name} ({', '.join(f'{key}={settings.get(key)}' for key in sorted_keys)})"


def find_protocol_differences(groups: Sequence[RunGroup]) -> list[str]:
    """Return the names of the protocol settings, such as "memory", in which `groups` differ."""
    return [
        name for key, name in _PROTOCOL_SETTINGS.items() if _find_conflicting_values(key, groups)
    ]


def find_comparability_warnings(
    groups: Sequence[RunGroup], ignored_keys: Collection[str] = ()
) -> list[str]:
    """Return a warning for each setting in which groups differ, and for each collapsed run.

    Args:
        groups: The groups that are shown together.
        ignored_keys: Settings that are meant to differ, such as those of a sweep.
    """
    warnings = []
    keys = [*_PROTOCOL_SETTINGS, *(key for group in groups for key in group.settings)]
    for key in dict.fromkeys(keys):
        values = _find_conflicting_values(key, groups)
        if values and key not in ignored_keys:
            subject = _PROTOCOL_SETTINGS.get(key, f"setting {key}")
            warnings.append(
                f"These runs are not comparable in their {subject}: {', '.join(values)}."
            )
    for group in groups:
        for run in group.runs:
            if run["collapsed"]:
                task = run["collapsed"][0]
                warnings.append(
                    f"{group.name} with seed {run['seed']}: accuracy on the new task {task} is "
                    f"{run['accuracy_by_task'][task - 1][-1]:.1f}%, below the collapse threshold "
                    f"of {COLLAPSE_THRESHOLD}%."
                )
    return warnings


def _find_conflicting_values(key: str, groups: Sequence[RunGroup]) -> list[str]:
    """Return the distinct values of the setting `key`, or [] if `groups` are comparable in it."""
    all_settings = [group.settings for group in groups if _is_applicable(key, group)]
    differs = any(settings[key] != all_settings[0][key] for settings in all_settings)
    if not differs or _differs_by_design(key, all_settings):
        return []
    return list(dict.fromkeys(str(settings[key]) for settings in all_settings))


def _is_applicable(key: str, group: RunGroup) -> bool:
    if key in ("method", "addons", "analyse") or key not in group.settings:
        return False
    return key not in _MEMORY_SETTINGS or group.first_run["exemplars"] > 0


def _differs_by_design(key: str, all_settings: Sequence[Json]) -> bool:
    """Whether a byte budget determines `key`, or each method uses its own default for it."""
    if key == "memory" and all(settings["budget"] for settings in all_settings):
        return True
    if key in _PROTOCOL_SETTINGS and key not in _PER_METHOD_SETTINGS:
        return False
    return all(is_default(key, settings) for settings in all_settings)
