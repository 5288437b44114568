"""`everlearn.run`: a benchmark of several methods, seeds and class orders, or a sweep."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn.benchmark.class_order import ClassOrder
from everlearn.benchmark.config_file import RunConfig, merge_configs, parse_sweep, read_config_file
from everlearn.benchmark.option_checks import check_run_options
from everlearn.benchmark.schema import Results
from everlearn.benchmark.sweep import expand_sweep
from everlearn.callbacks import Progress
from everlearn.data.datasets.source_paths import get_data_name
from everlearn.data.listing.label_file import LabelFileOptions
from everlearn.errors import UserError
from everlearn.storage import Json, PathLike

if TYPE_CHECKING:  # torch is imported only once the options have passed their checks
    from torch import nn

    from everlearn.data.datasets.sources import Dataset, DataSource
    from everlearn.nn.backbones.user_module import ModuleBackbone


def run(
    data: DataSource | Dataset | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    methods: Sequence[str] | None = None,
    addons: Sequence[str] | None = None,
    recipe: str | None = None,
    backbone: str | nn.Module | ModuleBackbone | None = None,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    base: int | None = None,
    inc: int | None = None,
    task_sizes: Sequence[int] | str | None = None,
    tasks: int | None = None,
    order_seed: int | Sequence[int] | None = None,
    class_order: ClassOrder | None = None,
    memory_per_class: int | None = None,
    validate: bool | None = None,
    class_list: PathLike | None = None,
    classes: str | None = None,
    label_options: LabelFileOptions | None = None,
    budget: str | None = None,
    feature_cache: PathLike | None = None,
    feature_cache_size: str | int | None = None,
    analyse: bool | None = None,
    tensorboard: bool | None = None,
    wandb: bool | None = None,
    overwrite: bool | None = None,
    device: str | None = None,
    precision: str | None = None,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Results:
    """Run or resume each method with each seed and class order, and return `out`/results.json.

    An argument that is None takes its value from `config`, or else its default. Every run is
    checked before `out` is modified.

    Args:
        data: The name or path of a data set, a `Dataset`, or a pair (train, test) of torch
            Datasets.
        out: The output directory. By default, runs/ and the name of `data` or, for a sweep, of
            `config`.
        config: A TOML file with options, settings and a table [sweep].
        sweep: A list of values for each option or setting, with the keys of a config file. Every
            combination runs.
        methods: The methods' names. By default, "balanced", or "analytic" under the recipe "quick".
        addons: The add-ons' names.
        recipe: The recipe's name. By default, the method's.
        backbone: The setting `backbone`: a name, or a module that maps images to features.
        seeds: The seeds of the initial weights, batches and augmentation. By default, 0.
        settings: Values by dotted key, such as "later.lr".
        base: The number of classes in the first task. By default, `inc`.
        inc: The number of classes in each later task. By default, there are up to ten tasks.
        task_sizes: The number of classes in each task, instead of `base` and `inc`.
        tasks: Stop after this many tasks.
        order_seed: The seed of the class order, or several. By default, 1993.
        class_order: Instead of `order_seed`: class names or indices, or a text file of them.
        memory_per_class: The setting `memory_per_class`.
        validate: Score on a tenth of the training images instead of the test set.
        class_list: As for `load_data`.
        classes: As for `load_data`.
        label_options: As for `load_data`.
        budget: The size of the final model and its exemplars together, such as "25MB".
        feature_cache: The directory in which runs on a frozen pretrained backbone share its
            features. By default, everlearn-features in `torch.hub.get_dir()`.
        feature_cache_size: The limit of that cache: "4GB" by default. 0 disables it.
        analyse: Also measure latency and drift.
        tensorboard: Log to TensorBoard.
        wandb: Log to Weights & Biases.
        overwrite: Delete the saved runs that this call repeats or that conflict with it.
        device: "auto" (the default), "cpu", "cuda" or "cuda:N"; or several, separated by commas.
        precision: "auto" (the default), "float32" or "bfloat16".
        jobs: The number of concurrent runs.
        slurm: Long options of sbatch. If given, each run is a Slurm job.
        progress: Receives the progress events.
    """
    options = {
        "data": data,
        "out": out,
        "method": methods,
        "add": addons,
        "recipe": recipe,
        "seed": seeds,
        "base": base,
        "inc": inc,
        "task_sizes": task_sizes,
        "tasks": tasks,
        "order_seed": order_seed,
        "class_order": class_order,
        "validate": validate,
        "class_list": class_list,
        "classes": classes,
        **dataclasses.asdict(label_options or LabelFileOptions()),
        "budget": budget,
        "feature_cache": feature_cache,
        "feature_cache_size": feature_cache_size,
        "analyse": analyse,
        "tensorboard": tensorboard,
        "wandb": wandb,
        "overwrite": overwrite,
        "device": device,
        "precision": precision,
        "jobs": jobs,
        "slurm": slurm,
    }
    overrides = RunConfig(
        {name: value for name, value in options.items() if value is not None},
        _combine_settings(settings or {}, backbone=backbone, memory_per_class=memory_per_class),
        parse_sweep(sweep or {}),
    )
    run_config = merge_configs(read_config_file(config) if config else RunConfig(), overrides)
    return _run_config(_snapshot_modules(run_config), config, progress or Progress())


def _combine_settings(settings: Mapping[str, Any], **arguments: Any) -> Json:
    given = {key: value for key, value in arguments.items() if value is not None}
    for key in given.keys() & settings.keys():
        raise UserError(f"{key} is given both as an argument and in settings. Give it once.")
    return {**settings, **given}


def _snapshot_modules(config: RunConfig) -> RunConfig:
    """Convert each `nn.Module` backbone once, since that copies and hashes its weights."""
    settings = dict(config.settings)
    sweep = dict(config.sweep)
    if "backbone" in settings:
        settings["backbone"] = _snapshot_module(settings["backbone"])
    if "backbone" in sweep:
        sweep["backbone"] = [_snapshot_module(value) for value in sweep["backbone"]]
    return dataclasses.replace(config, settings=settings, sweep=sweep)


def _snapshot_module(backbone: Any) -> Any:
    if backbone is None or isinstance(backbone, str):
        return backbone
    from everlearn.nn.backbones.user_module import to_module_backbone

    return to_module_backbone(backbone) or backbone


def _run_config(config: RunConfig, config_path: PathLike | None, progress: Progress) -> Results:
    points = expand_sweep(config)
    for point in points:
        check_run_options(point.options, point.settings)
    out = points[0].options.out or _get_default_directory(config, config_path)
    from everlearn.benchmark.sweep_execution import execute_points

    return execute_points(points, out.expanduser(), config.resolved, progress)


def _get_default_directory(config: RunConfig, config_path: PathLike | None) -> Path:
    name = get_data_name(config.options.get("data"))
    if config_path and config.sweep:
        name = Path(config_path).stem
    if name is None:
        raise UserError("There is no default output directory for this data. Give out.")
    return Path("runs", name)
