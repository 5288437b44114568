"""The commands run, report and reproduce."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import everlearn
from everlearn.benchmark.comparison import (
    list_rows,
    list_studies,
    make_comparison_table,
    make_row_table,
)
from everlearn.benchmark.published import STUDIES
from everlearn.benchmark.schema import FailedRun
from everlearn.cli.display import print_result, print_status, print_table
from everlearn.cli.options import (
    Add,
    AsJson,
    Backbone,
    Epochs,
    Memory,
    Overrides,
    Precision,
    Recipe,
    Weights,
    make_choice_option,
    parse_overrides,
    parse_pairs,
    parse_slurm_options,
)
from everlearn.cli.photos import Classes, Encoding, LabelColumn, PathColumn
from everlearn.cli.progress_bars import ProgressBars
from everlearn.errors import UserError
from everlearn.reporting import tables
from everlearn.reporting.groups import find_comparability_warnings, group_runs
from everlearn.reporting.summary import summarize_results

ClassList = Annotated[
    Path | None, Option(metavar="FILE", help="For an ImageNet directory: the classes to use.")
]
Seeds = Annotated[
    list[int] | None,
    Option(
        metavar="S",
        help="The seed of the initial weights, batches and augmentation. Repeatable.",
        show_default="0",
    ),
]
TaskLimit = Annotated[
    int | None, Option(metavar="K", help="Stop after K tasks.", show_default="all")
]
Devices = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="auto, cpu, cuda or cuda:N; or several, separated by commas.",
        show_default="auto",
    ),
]
Jobs = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The number of concurrent runs.",
        show_default="one for each --device; all on Slurm",
    ),
]
Slurm = Annotated[
    list[str] | None,
    Option(metavar="KEY[=VALUE]", help="Run on Slurm with this sbatch option. Repeatable."),
]
_OVERWRITE_HELP = "Delete the saved runs that this command repeats or that conflict with it."


def _make_switch(name: str, description: str) -> Any:
    """Return the flags --`name` and --no-`name`, so that either can override a config file."""
    return Option(
        f"--{name}/--no-{name}", help=description, show_default="off", rich_help_panel="Switches"
    )


def _print_output(
    result: Mapping[str, Any], as_json: bool, result_tables: Iterable[tables.Table]
) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for table in result_tables:
        if table.name != "summary":
            print_result("")
            print_result(table.title)
        headers, *rows = ([cell.replace("±", "+-") for cell in row] for row in table.format_rows())
        print_table(headers, rows)
        for footnote in table.footnotes:
            print_result(footnote)


def _is_secondary_process() -> bool:
    if "RANK" not in os.environ:  # so that a usage error does not wait for torch
        return False
    from everlearn.runtime.distributed import is_secondary_process

    return is_secondary_process()


@contextmanager
def _silence_secondary_process() -> Iterator[None]:
    """Under torchrun, let every process but the first print only its errors, and then exit."""
    if not _is_secondary_process():
        yield
        return
    with redirect_stderr(io.StringIO()):
        yield
    raise Exit


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print_status(f"Warning: {warning}")


def _raise_if_failed(failed: Sequence[FailedRun]) -> None:
    if failed:
        raise UserError(f"{failed[0]['run']} failed. {failed[0]['error']}")


def _refuse_other_options(context: Context, flag: str, allowed: Sequence[str]) -> None:
    """Raise UserError if the command line has an option other than `flag` and `allowed`."""
    for parameter in context.command.params:
        option = parameter.opts[0]
        source = context.get_parameter_source(str(parameter.name))
        is_given = source is not None and source.name == "COMMANDLINE"
        if is_given and option.startswith("--") and option not in (flag, *allowed):
            raise UserError(f"{option} has no effect with {flag}. Leave one of them out.")


def run(
    data: Annotated[
        str | None,
        Argument(
            metavar="DATA",
            help="digits, cifar100, tiny-imagenet, or a path. Required unless --config sets it.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The directory for the models, the logs and results.json.",
            show_default="runs/ and the name of DATA, or of a sweep's file",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE.toml",
            help="Options, settings and a sweep. The command line overrides them.",
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        make_choice_option(
            "methods",
            "A method. Repeatable. der is not Dark Experience Replay.",
            "balanced; analytic under quick",
        ),
    ] = None,
    add: Add = None,
    recipe: Recipe = None,
    backbone: Backbone = None,
    weights: Weights = None,
    base: Annotated[
        int | None, Option(metavar="M", help="Classes in the first task.", show_default="--inc")
    ] = None,
    inc: Annotated[
        int | None,
        Option(
            metavar="N", help="Classes in each later task.", show_default="up to ten equal tasks"
        ),
    ] = None,
    task_sizes: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Classes in each task, instead of --base and --inc."),
    ] = None,
    tasks: TaskLimit = None,
    memory: Memory = None,
    memory_per_class: Annotated[
        int | None, Option(metavar="N", help="Exemplars for each class, instead of --memory.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(metavar="SIZE", help="Bytes for the model and exemplars, instead of --memory."),
    ] = None,
    epochs: Epochs = None,
    seed: Seeds = None,
    order_seed: Annotated[
        list[int] | None,
        Option(metavar="S", help="The seed of the class order. Repeatable.", show_default="1993"),
    ] = None,
    class_order: Annotated[
        Path | None,
        Option(metavar="FILE", help="Class names or indices in order, instead of --order-seed."),
    ] = None,
    class_list: ClassList = None,
    classes: Classes = None,
    encoding: Encoding = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    feature_cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where runs on a frozen pretrained backbone share its features.",
            show_default="in torch's cache",
        ),
    ] = None,
    feature_cache_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="That cache's limit; 0 disables it.", show_default="4GB"),
    ] = None,
    validate: Annotated[
        bool | None, _make_switch("validate", "Score on a tenth of the training images.")
    ] = None,
    analyse: Annotated[bool | None, _make_switch("analyse", "Measure latency and drift.")] = None,
    tensorboard: Annotated[bool | None, _make_switch("tensorboard", "Log to TensorBoard.")] = None,
    wandb: Annotated[bool | None, _make_switch("wandb", "Log to Weights & Biases.")] = None,
    overwrite: Annotated[bool | None, _make_switch("overwrite", _OVERWRITE_HELP)] = None,
    device: Devices = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="auto, float32 or bfloat16.", show_default="auto")
    ] = None,
    jobs: Jobs = None,
    slurm: Slurm = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train on a data set task by task, and evaluate after each. Run it again to resume."""
    from everlearn.benchmark.config_file import read_config_file
    from everlearn.data.listing.label_file import LabelFileOptions

    settings = parse_overrides(
        overrides,
        backbone=backbone,
        weights=weights,
        memory=memory,
        memory_per_class=memory_per_class,
        epochs=epochs,
    )
    swept_keys = read_config_file(config).sweep if config else ()
    with _silence_secondary_process(), ProgressBars() as progress:
        results = everlearn.run(
            data,
            out,
            config=config,
            methods=method or None,
            addons=add or None,
            recipe=recipe,
            seeds=seed or None,
            settings=settings,
            base=base,
            inc=inc,
            task_sizes=task_sizes,
            tasks=tasks,
            order_seed=order_seed or None,
            class_order=class_order,
            validate=validate,
            class_list=class_list,
            classes=classes,
            label_options=LabelFileOptions(encoding, path_column, label_column),
            budget=budget,
            feature_cache=feature_cache,
            feature_cache_size=feature_cache_size,
            analyse=analyse,
            tensorboard=tensorboard,
            wandb=wandb,
            overwrite=overwrite,
            device=device,
            precision=precision,
            jobs=jobs,
            slurm=parse_slurm_options(slurm),
            progress=progress,
        )
    groups = group_runs([dict(result) for result in results["runs"]])
    summary = tables.build_summary_table(groups, [dict(failure) for failure in results["failed"]])
    _print_output(results, as_json, [summary, *tables.build_budget_tables(groups)])
    _print_warnings(find_comparability_warnings(groups, swept_keys))
    print_status(f"Results are in {progress.results_path}")
    _raise_if_failed(results["failed"])


def report(
    directories: Annotated[
        list[Path], Argument(metavar="DIR...", help="The --out of finished runs.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE.html", help="The page; or .md, .tex or .csv for the main table.")
    ] = Path("report.html"),
    files: Annotated[
        Path | None, Option(metavar="DIR", help="Also write every table and figure, for a paper.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs on one self-contained page."""
    warnings = everlearn.report(directories, out, files=files)
    if as_json:
        print(json.dumps({"report": str(out), **summarize_results(directories)}))
    _print_warnings(warnings)
    print_status(f"The report is in {out}")


def _print_studies(as_json: bool) -> None:
    listing = list_studies()
    if as_json:
        print(json.dumps(listing))
        return
    rows = [[study["name"], study["rows"], study["title"]] for study in listing["studies"]]
    print_table(["name", "rows", "title"], rows, numbers=[1])


def reproduce(
    context: Context,
    name: Annotated[str | None, Argument(help=f"A table or figure: {', '.join(STUDIES)}.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output directory.", show_default="runs/NAME")
    ] = None,
    row: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT", help="Only rows whose name has TEXT. Repeatable.", show_default="all"
        ),
    ] = None,
    recipe: Annotated[
        str, Option(metavar="NAME", help="paper, or fast for a shorter schedule.")
    ] = "paper",
    data: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="Your copy of cifar100, tiny-imagenet or imagenet100."),
    ] = None,
    class_list: ClassList = None,
    seed: Seeds = None,
    tasks: Annotated[
        int | None, Option(metavar="K", min=1, help="Stop after K tasks.", show_default="all")
    ] = None,
    epochs: Epochs = None,
    estimate: Annotated[bool, Option("--estimate", help="Only estimate the time.")] = False,
    list_only: Annotated[
        bool,
        Option("--list", help="List NAME's rows and published values, or all names."),
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)] = False,
    device: Devices = None,
    precision: Precision = "auto",
    jobs: Jobs = None,
    slurm: Slurm = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run a published table or figure, and compare the results. Run it again to resume."""
    if name is None:
        if not list_only:
            raise UserError("No table or figure is named. Give NAME; --list shows the names.")
        _refuse_other_options(context, "--list", ["--json"])
        _print_studies(as_json)
        return
    if list_only:
        _refuse_other_options(context, "--list", ["--row", "--json"])
        listing = list_rows(name, row or [])
        _print_output(listing, as_json, [make_row_table(listing)])
        return
    out = out or Path("runs", name)
    with _silence_secondary_process(), ProgressBars() as progress:
        result = everlearn.reproduce(
            name,
            out,
            rows=row or [],
            recipe=recipe,
            data=parse_pairs(data or []),
            class_list=class_list,
            seeds=seed or [0],
            tasks=tasks,
            settings=parse_overrides(overrides, epochs=epochs),
            estimate_only=estimate,
            overwrite=overwrite,
            device="auto" if device is None else device,
            precision=precision,
            jobs=jobs,
            slurm=parse_slurm_options(slurm),
            progress=progress,
        )
    if estimate:
        _print_output(result, as_json, [])
        return
    _print_output(result, as_json, [make_comparison_table(name, result)])
    print_status(f"The report is in {out / 'report.html'}")
    _raise_if_failed(result["failed"])
