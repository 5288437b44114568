"""Splitting a data set's classes into tasks."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from everlearn.benchmark.class_order import ClassOrder, resolve_class_order
from everlearn.data.datasets.sources import Dataset, DataSource, load_data
from everlearn.errors import UserError
from everlearn.storage import Json, PathLike

DEFAULT_ORDER_SEED = 1993  # PyCIL's
_HASH_LENGTH = 12


def split_classes(
    classes: Sequence[str], base: int | None, inc: int | None, order_seed: int
) -> list[tuple[str, ...]]:
    """Shuffle `classes`, and return the class names of each task.

    Args:
        classes: The class names.
        base: The number of classes in the first task. None or 0 selects `inc`.
        inc: The number of classes in each later task; a remainder forms the last task. None
            selects up to ten tasks.
        order_seed: The seed of the shuffle.
    """
    order = _shuffle_classes(classes, order_seed)
    return _split_order(order, _compute_task_sizes(len(classes), base, inc))


def _shuffle_classes(classes: Sequence[str], order_seed: int) -> list[str]:
    if not 0 <= order_seed < 2**32:
        raise UserError(f"The class order's seed is {order_seed}. Choose 0 to {2**32 - 1}.")
    return [classes[index] for index in np.random.RandomState(order_seed).permutation(len(classes))]


def _split_order(order: Sequence[str], task_sizes: Sequence[int]) -> list[tuple[str, ...]]:
    return [tuple(order[start:stop]) for start, stop in pairwise(accumulate(task_sizes, initial=0))]


def _get_default_increment(class_count: int) -> int:
    """Return the size of up to ten tasks of at least two classes, equal if possible."""
    minimum_size = max(2, math.ceil(class_count / 10))
    for size in range(minimum_size, class_count // 2 + 1):
        if class_count % size == 0:
            return size
    return minimum_size


def _compute_task_sizes(class_count: int, base: int | None, inc: int | None) -> list[int]:
    if base == 0:  # the literature's "B0": the first task has the size of the others
        base = None
    for option, value in (("base", base), ("inc", inc)):
        if value is not None and not 1 <= value <= class_count:
            raise UserError(
                f"`{option}={value}` is impossible: the data has {class_count} classes. "
                f"Choose 1 to {class_count}."
            )
    if base and inc and base < class_count < base + inc:
        raise UserError(
            f"`inc={inc}` is impossible: `base={base}` leaves {class_count - base} of the "
            f"{class_count} classes. Lower one of them."
        )
    inc = inc or _get_default_increment(class_count)
    return _repeat_increment(class_count, base or inc, inc)


def _repeat_increment(class_count: int, base: int, inc: int) -> list[int]:
    boundaries = [0, *range(base, class_count, inc), class_count]
    return [stop - start for start, stop in pairwise(boundaries)]


def _check_task_sizes(task_sizes: Sequence[int], class_count: int) -> None:
    text = ",".join(map(str, task_sizes))
    if not task_sizes or min(task_sizes) < 1:
        raise UserError(f"The task sizes {text!r} are invalid. Give each task at least 1 class.")
    if sum(task_sizes) > class_count:
        raise UserError(
            f"The task sizes {text} add up to {sum(task_sizes)}, and the data has {class_count} "
            "classes. Lower them."
        )
    if sum(task_sizes) < class_count:
        warnings.warn(
            f"The task sizes {text} use only the first {sum(task_sizes)} of the {class_count} "
            "classes in the class order.",
            stacklevel=1,
        )


class SplitConfig(NamedTuple):
    """A data set, and how its classes become tasks. The fields are parameters of `run`."""

    data: DataSource | Dataset
    class_list: PathLike | None = None
    base: int | None = None
    inc: int | None = None
    task_limit: int | None = None
    order_seed: int | None = DEFAULT_ORDER_SEED  # None with `class_order`
    validate: bool = False
    load_options: Mapping[str, Any] = {}  # further keywords of `load_data`
    class_order: ClassOrder | None = None
    task_sizes: Sequence[int] | None = None


class DatasetCache:
    """Loads and hashes each data set once, for all the runs of a command."""

    def __init__(self) -> None:
        self._datasets: dict[object, tuple[Dataset, str]] = {}

    def load_dataset(self, config: SplitConfig) -> tuple[Dataset, str]:
        """Return the data set to train and score on, and the hash of the complete data."""
        is_path = isinstance(config.data, str | os.PathLike)
        options = tuple(item for item in config.load_options.items() if item[1] is not None)
        data_key = config.data if is_path else id(config.data)
        key = (data_key, config.class_list, options, config.validate)
        if key not in self._datasets:
            dataset = _load_dataset(config)
            data_hash = dataset.train.compute_digest()[:_HASH_LENGTH]
            data_hash += dataset.test.compute_digest()[:_HASH_LENGTH]
            if config.validate:
                dataset = dataset.split_validation()
            self._datasets[key] = (dataset, data_hash)
        return self._datasets[key]


def _load_dataset(config: SplitConfig) -> Dataset:
    if not isinstance(config.data, Dataset):
        return load_data(config.data, config.class_list, **config.load_options)
    if config.class_list or any(config.load_options.values()):
        raise UserError(
            "class_list, classes and label_options have no effect on a Dataset that is already "
            "loaded. Give them to load_data."
        )
    return config.data


@dataclass(frozen=True, eq=False)
class Protocol:
    """A loaded data set and its sequence of tasks.

    Attributes:
        split_config: The options, with any `class_order` resolved to class names.
        dataset: The training and test images.
        tasks: The class names of each task that will run.
        all_tasks: The same, without the `task_limit`.
        settings: The values that must not change when a run resumes.
    """

    split_config: SplitConfig
    dataset: Dataset
    tasks: list[tuple[str, ...]]
    all_tasks: list[tuple[str, ...]]
    settings: Json

    @classmethod
    def create(cls, config: SplitConfig, datasets: DatasetCache | None = None) -> Self:
        """Load the data of `config`, from `datasets` if possible, and split its classes."""
        dataset, data_hash = (datasets or DatasetCache()).load_dataset(config)
        classes = dataset.train.get_present_classes()
        if config.task_sizes is None:
            task_sizes = _compute_task_sizes(len(classes), config.base, config.inc)
        else:
            task_sizes = list(config.task_sizes)
            _check_task_sizes(task_sizes, len(classes))

        order: Sequence[str]
        order_hash = None
        if config.class_order is None:
            assert config.order_seed is not None
            order = _shuffle_classes(classes, config.order_seed)
        else:
            label_options = config.load_options.get("label_options")
            encoding = label_options.encoding if label_options else None
            order = resolve_class_order(config.class_order, classes, sum(task_sizes), encoding)
            order_hash = hashlib.sha256(json.dumps(order).encode()).hexdigest()[:_HASH_LENGTH]
            config = config._replace(class_order=order)

        all_tasks = _split_order(order, task_sizes)
        if config.task_limit is not None and not 1 <= config.task_limit <= len(all_tasks):
            raise UserError(
                f"`tasks={config.task_limit}` is impossible: this split has {len(all_tasks)} "
                f"tasks. Choose 1 to {len(all_tasks)}, or make the tasks smaller."
            )
        tasks = all_tasks[: config.task_limit]
        _check_test_set(dataset, tasks)
        settings = {
            "data_hash": data_hash,
            "validate": config.validate,
            **_describe_task_sizes(task_sizes, len(classes)),
            "order_seed": config.order_seed,
            "class_order": order_hash,
        }
        return cls(config, dataset, tasks, all_tasks, settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the options, so that a job loads the data itself."""
        return Protocol.create, (self.split_config,)


def _describe_task_sizes(task_sizes: list[int], class_count: int) -> Json:
    """Return "base", "inc", and "task_sizes", which is None if the other two determine it."""
    base = task_sizes[0]
    inc = task_sizes[1] if len(task_sizes) > 1 else 0
    is_regular = task_sizes == _repeat_increment(class_count, base, inc or class_count)
    return {"base": base, "inc": inc, "task_sizes": None if is_regular else task_sizes}


def _check_test_set(dataset: Dataset, tasks: Sequence[tuple[str, ...]]) -> None:
    if dataset.test.size != dataset.train.size:
        raise UserError(
            f"The test images are {dataset.test.size} pixels, and the training images "
            f"{dataset.train.size}. Resize them to one size."
        )
    test_classes = set(dataset.test.get_present_classes())
    for task in tasks:
        if test_classes.isdisjoint(task):
            raise UserError(f"The task with the class {task[0]!r} has no test image. Add some.")
    unmatched = sorted(test_classes.symmetric_difference(dataset.train.get_present_classes()))
    if unmatched:
        warnings.warn(
            "These classes are not scored, since only one of the training and test sets has "
            f"them: {', '.join(map(repr, unmatched))}.",
            stacklevel=1,
        )
