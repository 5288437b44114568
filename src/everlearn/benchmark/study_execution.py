"""Estimating and running the selected rows of a published table or figure."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from everlearn.benchmark.comparison import (
    Reproduction,
    compare_row,
    make_comparison_table,
)
from everlearn.benchmark.estimates import TimeEstimator
from everlearn.benchmark.execution import execute_runs
from everlearn.benchmark.preparation import (
    Experiment,
    ExperimentConfig,
    prepare_experiments,
)
from everlearn.benchmark.protocol import DEFAULT_ORDER_SEED, SplitConfig
from everlearn.benchmark.published import DATASET_SIZES, STUDIES
from everlearn.benchmark.run_directory import RESULTS_FILENAME
from everlearn.benchmark.run_options import RunOptions
from everlearn.benchmark.studies.rows import Row
from everlearn.benchmark.workers import Workers
from everlearn.callbacks import Progress
from everlearn.data.datasets.imagenet import PUBLISHED
from everlearn.errors import UserError
from everlearn.learner.plan import Plan
from everlearn.reporting.page import check_report_paths, report
from everlearn.runtime import distributed
from everlearn.runtime.device import Device
from everlearn.storage import Json, read_json


def execute_rows(
    name: str,
    options_by_row: Sequence[tuple[Row, RunOptions]],
    out: Path,
    settings: Mapping[str, Any],
    estimate_only: bool,
    progress: Progress,
) -> Reproduction:
    """Run each row with its options. The other parameters are those of `reproduce`."""
    _, options = options_by_row[0]  # for those that all rows share
    workers = Workers(options.device, options.jobs, options.slurm)
    configs = [
        (row, _make_experiment_config(name, row, row_options, out, settings, workers))
        for row, row_options in options_by_row
    ]
    if estimate_only:
        return {"seconds": _estimate_rows(configs, progress), "figures": []}

    check_report_paths(out / "report.html", out / "files")
    experiments = prepare_experiments([config for _, config in configs])
    try:
        seconds = _estimate_rows(configs, progress)
    except (UserError, RuntimeError, MemoryError) as error:
        warnings.warn(f"There is no time estimate, since its dry run failed: {error}", stacklevel=1)
        seconds = {}
    execute_runs(experiments, workers, progress)

    result: Reproduction = {"seconds": seconds, "figures": [], "failed": []}
    result["like_for_like"] = options.recipe == "paper" and not (options.tasks or settings)
    results_by_row: dict[str, list[Json]] = {}
    for (row, _), experiment in zip(configs, experiments, strict=True):
        results_by_row[row.name] = _read_row_results(result, row, experiment)
        result["figures"] += compare_row(row, results_by_row)
    if not distributed.is_secondary_process():
        leading = [make_comparison_table(name, result)]
        directories = [experiment.config.out for experiment in experiments]
        report(directories, out / "report.html", files=out / "files", leading=leading)
    return result


def _make_experiment_config(
    name: str,
    row: Row,
    options: RunOptions,
    out: Path,
    settings: Mapping[str, Any],
    workers: Workers,
) -> ExperimentConfig:
    return ExperimentConfig(
        out / row.name,
        SplitConfig(options.data, options.class_list, options.base, options.inc, options.tasks),
        methods=options.method,
        addons=options.add,
        recipe=options.recipe,
        seeds=options.seed,
        order_seeds=[DEFAULT_ORDER_SEED],
        settings=settings,
        device=workers.local_device,
        precision=options.precision,
        defaults=_get_row_settings(row, options.recipe),
        analyse=STUDIES[name].analyse,
        overwrite=options.overwrite,
    )


def _get_row_settings(row: Row, recipe: str | None) -> Json:
    """Return the settings of `row`, which hold for a copy of its data set in any format."""
    settings = dict(row.settings)
    if recipe == "paper":
        settings = {**PUBLISHED.get(row.split.data, {}), **row.paper_settings, **settings}
    if row.doubled:  # DLC's published second phase has `later.epochs` in every task
        normal = Plan.resolve(row.method, row.addons, recipe, {}, defaults=settings).settings
        settings["first.epochs"] = normal.first.epochs + normal.later.epochs
        settings["later.epochs"] = 2 * normal.later.epochs
    return settings


def _estimate_rows(
    configs: Sequence[tuple[Row, ExperimentConfig]], progress: Progress
) -> dict[str, float]:
    """Estimate each row's remaining training seconds, without loading its data."""
    _, first_config = configs[0]
    estimator = TimeEstimator(Device.resolve(first_config.device, first_config.precision))
    seconds_by_row = {}
    for row, config in configs:
        class_count, images_per_class, side = DATASET_SIZES[row.split.data]
        _, base, inc = row.split
        task_sizes = [base, *[inc] * ((class_count - base) // inc)][
            : config.split_config.task_limit
        ]
        remaining_seeds = set(config.seeds)
        if (config.out / RESULTS_FILENAME).exists() and not config.overwrite:
            for result in read_json(config.out / RESULTS_FILENAME)["runs"]:
                if len(result["accuracy"]) >= len(task_sizes):
                    remaining_seeds.discard(result["seed"])
        seconds = 0.0
        if remaining_seeds:
            plan = Plan.resolve(
                row.method, row.addons, config.recipe, config.settings, defaults=config.defaults
            )
            seconds = estimator.estimate_seconds(plan, task_sizes, images_per_class, (side, side))
        seconds_by_row[row.name] = len(remaining_seeds) * seconds
    progress.time_estimated(seconds_by_row)
    return seconds_by_row


def _read_row_results(result: Reproduction, row: Row, experiment: Experiment) -> list[Json]:
    """Return the finished runs of `row`, and update "failed" and "like_for_like" in `result`."""
    protocol = experiment.runs[0].protocol
    document = read_json(experiment.config.out / RESULTS_FILENAME)
    for failure in document["failed"]:
        result["failed"].append(failure | {"run": f"{row.name}/{failure['run']}"})
    if len(protocol.dataset.train.get_present_classes()) != DATASET_SIZES[row.split.data][0]:
        result["like_for_like"] = False
    # An earlier command may have left seeds that stopped after another number of tasks.
    return [run for run in document["runs"] if len(run["accuracy"]) == len(protocol.tasks)]
