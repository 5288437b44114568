"""Running the rows of a published table or figure."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn.benchmark.comparison import Reproduction, select_rows
from everlearn.benchmark.option_checks import check_run_options
from everlearn.benchmark.published import DATASET_SIZES
from everlearn.benchmark.run_options import RunOptions
from everlearn.benchmark.studies.rows import Row
from everlearn.callbacks import Progress
from everlearn.errors import UserError, make_unknown_name_error
from everlearn.storage import PathLike

if TYPE_CHECKING:  # torch is imported only once the options have passed their checks
    from everlearn.data.datasets.sources import Dataset


def reproduce(
    name: str,
    out: PathLike,
    *,
    rows: Sequence[str] = (),
    recipe: str = "paper",
    data: Mapping[str, PathLike | Dataset] | None = None,
    class_list: PathLike | None = None,
    seeds: Sequence[int] = (0,),
    tasks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    estimate_only: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Reproduction:
    """Run or resume the rows of a published table or figure, and write `out`/report.html.

    Args:
        name: The name of the table or figure.
        out: The output directory, which gets a subdirectory for each row.
        rows: Run only the rows whose names contain one of these strings.
        recipe: "paper" for the published protocol, or another recipe's name.
        data: A local copy of "cifar100", "tiny-imagenet" or "imagenet100", by that name.
        class_list: The file that selects the classes of "imagenet100".
        seeds: As for `run`.
        tasks: As for `run`.
        settings: As for `run`. They override the published ones.
        estimate_only: Only estimate the training time.
        overwrite: As for `run`.
        device: As for `run`.
        precision: As for `run`.
        jobs: As for `run`.
        slurm: As for `run`.
        progress: Receives the progress events.
    """
    data = data or {}
    settings = settings or {}
    options_by_row = []
    for row in _select_runnable_rows(name, rows, data, class_list):
        data_name, base, inc = row.split
        options = RunOptions(
            data=data.get(data_name, data_name),
            method=[row.method],
            add=list(row.addons),
            recipe=recipe,
            seed=list(seeds),
            base=base,
            inc=inc,
            tasks=tasks,
            class_list=Path(class_list) if class_list and data_name == "imagenet100" else None,
            overwrite=overwrite,
            device=device,
            precision=precision,
            jobs=jobs,
            slurm=None if slurm is None else dict(slurm),
        )
        check_run_options(options, settings)
        options_by_row.append((row, options))
    from everlearn.benchmark.study_execution import execute_rows

    out = Path(out).expanduser()
    return execute_rows(name, options_by_row, out, settings, estimate_only, progress or Progress())


def _select_runnable_rows(
    name: str, patterns: Sequence[str], data: Mapping[str, Any], class_list: PathLike | None
) -> list[Row]:
    rows = select_rows(name, patterns)
    for key in data.keys() - DATASET_SIZES.keys():
        raise make_unknown_name_error("data set", key, DATASET_SIZES)
    runnable = [row for row in rows if row.split.data != "imagenet100" or "imagenet100" in data]
    remedy = "Give --data imagenet100=DIR and --class-list FILE."
    if not runnable:
        raise UserError(f"These rows need ImageNet. {remedy}")
    used_data = {row.split.data for row in runnable}
    if data and used_data.isdisjoint(data):
        raise UserError(
            f"--data {', '.join(data)} has no effect: these rows use "
            f"{', '.join(sorted(used_data))}. Name that data set, or leave --data out."
        )
    if class_list and "imagenet100" not in used_data:
        raise UserError(
            "--class-list has no effect without rows on ImageNet and --data imagenet100=DIR. "
            "Give those, or leave it out."
        )
    if len(runnable) < len(rows):
        warnings.warn(f"The rows on ImageNet are left out. {remedy}", stacklevel=1)
    return runnable
