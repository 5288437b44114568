"""Writing a report: one HTML page, and its tables and figures as separate files."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from everlearn.errors import UserError
from everlearn.reporting.groups import find_comparability_warnings, group_runs, load_results
from everlearn.reporting.output_kinds import FIGURE_METADATA, get_report_kind
from everlearn.reporting.plots import PLOT_NAMES, Plot, build_plots
from everlearn.reporting.table_formats import TABLE_FORMATS
from everlearn.reporting.tables import TABLE_NAMES, Table, build_tables
from everlearn.storage import PathLike
from everlearn.storage.output_files import check_output, write_output
from everlearn.templates import render_template

_FIGURE_SUFFIXES = (".pdf", ".png")
# A name with dollar signs is not parsed as a formula. Journals require TrueType fonts in a PDF.
_STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}


def check_report_paths(out: Path, files: Path | None) -> None:
    """Raise UserError if a report at `out`, with `files`, could replace a foreign file."""
    if out.suffix not in (".html", *TABLE_FORMATS):
        raise UserError(f"{out} has an unsupported suffix. End it in .html, .md, .tex or .csv.")
    paths = [out]
    if files:
        paths += [files / f"{name}{suffix}" for name in TABLE_NAMES for suffix in TABLE_FORMATS]
        paths += [files / f"{name}{suffix}" for name in PLOT_NAMES for suffix in _FIGURE_SUFFIXES]
    _check_outputs(paths)


def _check_outputs(paths: Iterable[Path]) -> None:
    for path in paths:
        check_output(path, get_report_kind(path), allow_missing_parent=True)


def report(
    folders: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    files: PathLike | None = None,
    leading: Sequence[Table] = (),
) -> list[str]:
    """Compare finished runs. Those that differ only in seed and class order are averaged.

    Args:
        folders: One or more output directories of runs, or parents of such directories.
        out: The self-contained HTML page to write. A path that ends in .md, .tex or .csv gets
            only the main table.
        files: A directory in which to also write every table as Markdown, LaTeX and CSV, and
            every figure as PDF and PNG.
        leading: Tables to put before the main table.

    Returns:
        Warnings about runs that are not comparable, and about collapsed tasks.

    Raises:
        UserError: If there is no finished run, or an output path holds a file that is not from a
            report. Nothing is written.
    """
    out = Path(out).expanduser()
    check_report_paths(out, None)
    runs, failed = load_results(folders)
    groups = group_runs(runs)
    tables = [*leading, *build_tables(groups, failed)]
    warnings = find_comparability_warnings(groups)
    with matplotlib.rc_context(_STYLE):
        plots = build_plots(groups) if files or out.suffix == ".html" else []
        pngs = [_encode_figure(plot.figure, ".png") for plot in plots]
        contents = _render_files(Path(files).expanduser(), tables, plots, pngs) if files else {}
        if out.suffix == ".html":
            contents[out] = render_template(
                "runs.html",
                tables=tables,
                images=[
                    (plot.title, base64.b64encode(png).decode())
                    for plot, png in zip(plots, pngs, strict=True)
                ],
                groups=groups,
                warnings=warnings,
                failed=failed,
            ).encode()
        else:
            contents[out] = TABLE_FORMATS[out.suffix](tables[0]).encode()
    _check_outputs(contents)
    for path, content in contents.items():
        write_output(path, content)
    return warnings


def _render_files(
    directory: Path, tables: Sequence[Table], plots: Sequence[Plot], pngs: Sequence[bytes]
) -> dict[Path, bytes]:
    contents = {}
    for table in tables:
        for suffix, format_table in TABLE_FORMATS.items():
            contents[directory / f"{table.name}{suffix}"] = format_table(table).encode()
    for plot, png in zip(plots, pngs, strict=True):
        contents[directory / f"{plot.name}.pdf"] = _encode_figure(plot.figure, ".pdf")
        contents[directory / f"{plot.name}.png"] = png
    return contents


def _encode_figure(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix.removeprefix("."), dpi=150, metadata=FIGURE_METADATA)
    return file.getvalue()
