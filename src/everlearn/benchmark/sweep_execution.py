"""From the points of a sweep to their finished runs. A plain benchmark has one point."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from everlearn.benchmark.cache_options import refuse_unused_cache, resolve_feature_cache
from everlearn.benchmark.execution import execute_runs
from everlearn.benchmark.preparation import Experiment, ExperimentConfig, prepare_experiments
from everlearn.benchmark.protocol import DEFAULT_ORDER_SEED, SplitConfig
from everlearn.benchmark.run_directory import RESULTS_FILENAME, check_sweep_directory
from everlearn.benchmark.schema import Results
from everlearn.benchmark.sweep import SweepPoint
from everlearn.benchmark.workers import Workers
from everlearn.callbacks import Progress
from everlearn.config.applicability import SWEEP_RULES, find_unused_reason
from everlearn.data.listing.label_file import LabelFileOptions
from everlearn.errors import UserError
from everlearn.storage import Json, read_json


def execute_points(
    points: Sequence[SweepPoint], out: Path, resolved: Json, progress: Progress
) -> Results:
    """Check and then finish every run of `points`, and return `out`/results.json.

    Args:
        points: The result of `expand_sweep`.
        out: The output directory.
        resolved: The table [resolved] of a config file.
        progress: Receives the progress events.
    """
    options = points[0].options  # for those that cannot be swept
    workers = Workers(options.device, options.jobs, options.slurm)
    sweep_directory = None
    if points[0].name:
        check_sweep_directory(out)
        sweep_directory = out

    experiments = prepare_experiments(
        [_make_experiment_config(point, out, workers, resolved) for point in points]
    )
    _refuse_unused_increment(experiments)
    refuse_unused_cache(options, [run.plan for each in experiments for run in each.runs])
    progress.classes_found(experiments[0].runs[0].protocol.dataset.train.get_present_classes())
    execute_runs(_deduplicate_runs(experiments), workers, progress, sweep_directory)
    progress.results_written(out / RESULTS_FILENAME)
    return cast(Results, read_json(out / RESULTS_FILENAME))


def _make_experiment_config(
    point: SweepPoint, out: Path, workers: Workers, resolved: Json
) -> ExperimentConfig:
    options = point.options
    label_options = LabelFileOptions(options.encoding, options.path_column, options.label_column)
    split_config = SplitConfig(
        options.data,
        options.class_list,
        base=options.base,
        inc=options.inc,
        task_limit=options.tasks,
        validate=options.validate,
        load_options={
            "classes": options.classes,
            "label_options": None if label_options == LabelFileOptions() else label_options,
        },
        class_order=options.class_order,
        task_sizes=options.task_sizes,
    )
    order_seeds: Sequence[int | None] = [DEFAULT_ORDER_SEED]
    if options.class_order is not None:
        order_seeds = [None]
    elif options.order_seed is not None:
        order_seeds = options.order_seed
    return ExperimentConfig(
        out / point.name,
        split_config,
        methods=options.method,
        addons=options.add,
        recipe=options.recipe,
        seeds=options.seed,
        order_seeds=order_seeds,
        settings=point.settings,
        device=workers.local_device,
        precision=options.precision,
        resolved=resolved,
        budget=options.budget,
        feature_cache=resolve_feature_cache(options),
        analyse=options.analyse,
        tensorboard=options.tensorboard,
        wandb=options.wandb,
        overwrite=options.overwrite,
        is_in_sweep=bool(point.name),
    )


def _refuse_unused_increment(experiments: Sequence[Experiment]) -> None:
    for experiment in experiments:
        config = experiment.config.split_config
        has_one_task = len(experiment.runs[0].protocol.all_tasks) == 1
        if not (config.base and config.inc and has_one_task) or experiment.retained:
            return
    raise UserError(
        f"`inc={config.inc}` has no effect: `base={config.base}` leaves no class. Lower `base`."
    )


def _deduplicate_runs(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Omit each run that differs from another only in settings that have no effect on it."""
    runs = [run for experiment in experiments for run in experiment.runs]
    directories_by_identity: dict[str, Path] = {}
    for run in sorted(runs, key=lambda run: not run.directory.exists()):  # prefer a saved run
        settings = run.settings
        keys = [key for key in settings if not find_unused_reason(key, settings, SWEEP_RULES)]
        identity = repr(([(key, settings[key]) for key in keys], len(run.protocol.tasks)))
        directories_by_identity.setdefault(identity, run.directory)
    directories = set(directories_by_identity.values())
    distinct_experiments = []
    for experiment in experiments:
        distinct_runs = [run for run in experiment.runs if run.directory in directories]
        if distinct_runs:
            distinct_experiments.append(experiment._replace(runs=distinct_runs))
    return distinct_experiments
