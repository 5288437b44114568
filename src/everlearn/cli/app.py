"""The command-line application, and the mapping from errors to exit codes."""

import json
import sys
import warnings
from typing import Annotated, NoReturn

import typer
from typer import Option

import everlearn
from everlearn.cli import benchmarks, corrections, display, migration, photos, serving, versions
from everlearn.cli.options import AsJson, CommandGroup, StrictCommand
from everlearn.errors import UpdateRefused, UserError
from everlearn.registry import REGISTRY, STORAGE_GROUPS, load_installed_plugins, load_plugin
from everlearn.runtime.allocator import configure_allocator

app = typer.Typer(
    cls=CommandGroup,
    help="Teach an image classifier new classes without forgetting the old ones.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    photos.learn,
    photos.predict,
    photos.evaluate,
    photos.calibrate,
    photos.export,
    corrections.audit,
    corrections.forget,
    serving.serve,
    migration.rebuild,
    versions.info,
    versions.rollback,
    versions.prune,
    benchmarks.run,
    benchmarks.report,
    benchmarks.reproduce,
):
    app.command()(command)
app.command("import")(migration.import_checkpoint)
app.command("photos")(corrections.list_photos)
app.add_typer(versions.classes, name="classes", cls=CommandGroup)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(everlearn.__version__)
        raise typer.Exit


@app.callback()
def _apply_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py",
            help="A file or module that registers methods or other components. Repeatable.",
        ),
    ] = None,
) -> None:
    for source in plugin or []:
        load_plugin(source)


@app.command("list")
def list_names(as_json: AsJson = False) -> None:
    """Show the methods, add-ons, recipes, backbones, exemplar selectors and data sets."""
    load_installed_plugins()
    groups = {group: entries for group, entries in REGISTRY.items() if group not in STORAGE_GROUPS}
    if as_json:
        print(json.dumps({group: list(entries) for group, entries in groups.items()}))
        return
    rows = [
        ["" if index else group, name, entry.summary]
        for group, entries in groups.items()
        for index, (name, entry) in enumerate(entries.items())
    ]
    display.print_table(["kind", "name", "description"], rows, numbers=())


for command_info in (*app.registered_commands, *versions.classes.registered_commands):
    command_info.cls = StrictCommand


def _exit_with_error(message: object, exit_code: int) -> NoReturn:
    display.print_status(f"Error: {message}")
    sys.exit(exit_code)


def main() -> None:
    """Run the command line. Invalid input exits with code 2, and a refused update with 3."""
    configure_allocator()
    warnings.showwarning = lambda message, *_, **__: display.print_status(f"Warning: {message}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except UpdateRefused as error:
        _exit_with_error(error, 3)
    except UserError as error:
        _exit_with_error(error, 2)
    except OSError as error:
        _exit_with_error(f"{error}. Correct that, and run the same command again.", 2)
