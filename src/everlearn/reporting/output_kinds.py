"""How to recognize the files that an earlier `report` wrote."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from everlearn.storage.output_files import OutputKind, is_html_page, read_header

FIGURE_METADATA = {"Creator": "everlearn"}  # for `Figure.savefig`

_FIGURE_MARKERS = (b"/Creator (everlearn)", b"tEXtCreator\0everlearn")
_MATPLOTLIB_MARKERS = (b"/Creator (Matplotlib", b"tEXtSoftware\0Matplotlib")
# The header row of each table, as this or an earlier release wrote it, with ";" between the cells.
# Without a row of its own, the name of a column group comes before the header and a colon.
_TABLE_HEADER = re.compile(
    r"run;average;last;forgot(;BWT)?(;top-5)?(;task-aware)?;NME;tasks;seeds;params;stored;seconds"
    r"|method(;average;last;runs)+"
    r"|run(;average;last)+"
    r"|run(;\d+\.\d+)+"
    r"|run;exit;cost;average;last;forgot"
    r"|run;plain last;own threshold;test-chosen threshold"
    r"|run;some exit;overthinking"
    r"|run;task;drift, exemplars;drift, test;KL(;[^;]+){3}"
    r"|row;figure;ours;published;difference(;ours, own threshold)?"
)
_CSV_EXTRA_SUFFIXES = ("_std", "_count", "_cost", "_orders", "_compressed")
_MARKDOWN_TABLE = re.compile(r"\| (.*) \|\n\| --- (?:\| --: )*\|\n(?:\| .* \|\n)*")
_LATEX_TABLE = re.compile(
    r"\\begin\{tabular\}\{lr*\}\n\\toprule\n(?:\\multicolumn.*\n\\cmidrule.*\n)?"
    r"(.*) \\\\\n\\midrule\n(?:.* \\\\\n)*\\bottomrule\n\\end\{tabular\}\n"
)


def _is_table_header(headers: Iterable[str]) -> bool:
    names = [header.rpartition(": ")[2] for header in headers]
    return _TABLE_HEADER.fullmatch(";".join(names)) is not None


def _read_text(path: Path, prefix: bytes) -> str:
    """Return the text of `path`, or "" if it does not start with `prefix`."""
    if not read_header(path).startswith(prefix):
        return ""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _is_text_table(text: str, pattern: re.Pattern[str], separator: str) -> bool:
    match = pattern.fullmatch(text)
    return bool(match and _is_table_header(match[1].split(separator)))


def _is_markdown_table(path: Path) -> bool:
    return _is_text_table(_read_text(path, b"| "), _MARKDOWN_TABLE, " | ")


def _is_latex_table(path: Path) -> bool:
    return _is_text_table(_read_text(path, rb"\begin{tabular}"), _LATEX_TABLE, " & ")


def _is_csv_table(path: Path) -> bool:
    try:
        rows = list(csv.reader(io.StringIO(_read_text(path, codecs.BOM_UTF8))))
    except csv.Error:
        return False
    if not rows or any(len(row) != len(rows[0]) for row in rows):
        return False
    return _is_table_header(name for name in rows[0] if not name.endswith(_CSV_EXTRA_SUFFIXES))


def _has_marker(path: Path, markers: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    return any(marker in content for marker in markers)


def _is_figure(path: Path) -> bool:
    if _has_marker(path, _FIGURE_MARKERS):
        return True
    # A figure from before FIGURE_METADATA is one of an unmarked pair beside the summary table.
    for suffix in (".pdf", ".png"):
        figure = path.with_suffix(suffix)
        if _has_marker(figure, _FIGURE_MARKERS) or not _has_marker(figure, _MATPLOTLIB_MARKERS):
            return False
    summary = path.with_name("summary.csv")
    return summary.is_file() and _is_csv_table(summary)


def _is_report_page(path: Path) -> bool:
    return is_html_page(path, b"Class-incremental runs")


_KINDS = {
    ".html": OutputKind("a report page", _is_report_page),
    ".md": OutputKind("a report table", _is_markdown_table),
    ".tex": OutputKind("a report table", _is_latex_table),
    ".csv": OutputKind("a report table", _is_csv_table),
    ".pdf": OutputKind("a report figure", _is_figure),
    ".png": OutputKind("a report figure", _is_figure),
}


def get_report_kind(path: Path) -> OutputKind:
    """Return the kind of report file that the suffix of `path` selects."""
    return _KINDS[path.suffix]
