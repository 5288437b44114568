"""Expanding a sweep into its points, each of which has one output directory."""

import hashlib
import os
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.benchmark.config_file import RunConfig
from everlearn.benchmark.run_options import OPTION_NAMES, RunOptions, validate_options
from everlearn.errors import UserError
from everlearn.storage import Json

POINT_PATTERN = "*=*"  # matches the directory name of every sweep point
_REPEATABLE_OPTIONS = ("method", "seed", "order_seed")  # their runs share a directory
_FIXED_OPTIONS = (
    "out",
    "device",
    "jobs",
    "slurm",
    "overwrite",
    "tensorboard",
    "wandb",
    "feature_cache",
    "feature_cache_size",
)
_MAX_NAME_LENGTH = 100


class SweepPoint(NamedTuple):
    """One combination of the swept values.

    Attributes:
        name: The name of its directory. It is empty if the runs need no subdirectory.
        options: Its options.
        settings: Its settings.
    """

    name: str
    options: RunOptions
    settings: Json


def expand_sweep(config: RunConfig) -> list[SweepPoint]:
    """Return a point for each element of the Cartesian product of the lists in `config.sweep`."""
    options = dict(config.options)
    axes = {}
    for key, values in config.sweep.items():
        if key in _FIXED_OPTIONS:
            raise UserError(
                f"{key} cannot be swept: it applies to the whole sweep. Give one value."
            )
        if key in _REPEATABLE_OPTIONS:
            options[key] = values
        else:
            axes[key] = values

    component_names = config.get_component_names()
    points: dict[str, SweepPoint] = {}
    for values in product(*axes.values()):
        swept = dict(zip(axes, values, strict=True))
        swept_options = {key: value for key, value in swept.items() if key in OPTION_NAMES}
        swept_settings = {key: value for key, value in swept.items() if key not in OPTION_NAMES}
        point_options = validate_options(options | swept_options)
        # The settings of an add-on apply only to the points that use it.
        unused_components = component_names - {*point_options.method, *point_options.add}
        settings = _omit_components(config.settings | swept_settings, unused_components)
        name = _format_point_name(_omit_components(swept, unused_components))
        points.setdefault(name, SweepPoint(name, point_options, settings))
    return list(points.values())


def _omit_components(values: Json, components: set[str]) -> Json:
    return {key: value for key, value in values.items() if key.rpartition(".")[0] not in components}


def _format_point_name(values: Mapping[str, Any]) -> str:
    """Return a portable file name. A hash is appended if it cannot show `values` exactly."""
    texts = {key: _format_value(values[key]) for key in sorted(values)}
    exact_name = ",".join(f"{key}={text}" for key, text in texts.items())
    name = ",".join(f"{key}={Path(text).name}" for key, text in texts.items())
    name = re.sub(r"[^\w.,=+-]|\.$", "_", name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    if name == exact_name:
        return name
    return f"{name}-{hashlib.sha256(os.fsencode(exact_name)).hexdigest()[:8]}"


def _format_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | os.PathLike):
        return str(value)
    if isinstance(value, list | tuple):
        return "+".join(map(_format_value, value)) or "none"
    if isinstance(getattr(value, "name", None), str):  # a `ModuleBackbone`
        return value.name
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        return _format_value(value.tolist())
    raise UserError(
        f"A sweep cannot name a directory after a {type(value).__name__}. Sweep over names, "
        "paths or numbers."
    )
