"""The checks of a benchmark's options that need neither its data nor torch."""

import os
from collections.abc import Mapping
from typing import Any

from everlearn.benchmark.loggers import require_extra
from everlearn.benchmark.run_options import RunOptions
from everlearn.benchmark.slurm import build_executor_parameters
from everlearn.config.plan_checks import check_plan_arguments
from everlearn.config.precisions import check_precision
from everlearn.config.settings import parse_memory_size
from everlearn.data.datasets.source_paths import check_data_source
from everlearn.data.listing.directories import resolve_existing_path
from everlearn.data.listing.text_files import read_text_file
from everlearn.errors import UserError


def check_run_options(options: RunOptions, settings: Mapping[str, Any]) -> None:
    """Raise UserError for what is invalid in `options` or `settings`, whatever the data holds."""
    if options.data is None:
        raise UserError("No data is given. Give DATA, or set data in the config file.")
    if "seed" in settings:
        raise UserError(
            "A run's seed is not set with the settings. Use --seed, or seeds= in Python."
        )
    component_names = [*options.method, *options.add]
    check_plan_arguments(options.method, options.add, options.recipe, settings, component_names)
    check_precision(options.precision)
    parse_budget(options.budget)
    if options.slurm is not None:
        build_executor_parameters(options.slurm)
    if options.tensorboard:
        require_extra("tensorboard")
    if options.wandb:
        require_extra("wandb")
    check_data_source(options.data)
    if isinstance(options.class_order, str | os.PathLike):
        read_text_file(resolve_existing_path(options.class_order), options.encoding)


def parse_budget(budget: str | None) -> int | None:
    """Return the option `budget` in bytes, or raise UserError."""
    if budget is None:
        return None
    try:
        size = parse_memory_size(budget)
    except ValueError:
        size = 0
    if isinstance(size, int) or size == "0B":
        raise UserError(f"`budget={budget}` is not a size. Give one such as 23.5MiB or 25MB.")
    return int(size.removesuffix("B"))
