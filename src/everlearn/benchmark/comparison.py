"""A study's rows and published values, and our results beside them. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NotRequired, TypedDict

from everlearn.benchmark.published import STUDIES
from everlearn.benchmark.schema import FailedRun, OperatingPoint
from everlearn.benchmark.studies.rows import Figure, Row
from everlearn.errors import make_unknown_name_error
from everlearn.reporting.cells import Cell, make_mean_cell, make_number_cell
from everlearn.reporting.metrics import count_feature_parameters
from everlearn.reporting.tables import Table
from everlearn.storage import Json

_THRESHOLD_FOOTNOTE = (
    "The paper chooses exit thresholds on the test images. Our own are chosen on held-out "
    "images, or on training images if none is held out. Each realized cost is in brackets."
)
# The DLC paper counts no classifier head, and four bytes for a parameter.
SIZE_MEASURES: dict[str, Callable[[Json], float]] = {
    "parameters": lambda run: count_feature_parameters(run) / 1e6,
    "backbone": lambda run: run["backbone_parameters"] / 1e6,
    "extra_parameters": lambda run: (
        (count_feature_parameters(run) - run["backbone_parameters"]) / 1e6
    ),
    "memory": lambda run: (4 * count_feature_parameters(run) + run["memory_bytes"]) / 2**20,
}


class ComparedFigure(TypedDict):
    """One published value, and ours.

    Attributes:
        row: The row's name.
        figure: The value's label.
        published: The published value, if there is one.
        caveat: Why the two are not comparable; empty if they are.
        notes: What the row assumes where the paper is silent.
        ours: Our value for each seed.
        cost: For a compute budget: the realized cost for each seed.
        test_chosen: For a compute budget: each seed's result with the paper's threshold rule.
    """

    row: str
    figure: str
    published: float | None
    caveat: str
    notes: list[str]
    ours: list[float]
    cost: NotRequired[list[float]]
    test_chosen: NotRequired[list[OperatingPoint]]


class Reproduction(TypedDict):
    """The result of `reproduce`. An estimate has only the first two keys.

    Attributes:
        seconds: The estimated training time of each row.
        figures: The published values, and ours.
        failed: The runs that failed.
        like_for_like: Whether the runs followed the published protocol.
    """

    seconds: dict[str, float]
    figures: list[ComparedFigure]
    failed: NotRequired[list[FailedRun]]
    like_for_like: NotRequired[bool]


def select_rows(name: str, patterns: Sequence[str]) -> list[Row]:
    """Return the rows of study `name` whose names contain one of `patterns`, or all without any."""
    if name not in STUDIES:
        raise make_unknown_name_error("table or figure", name, STUDIES)
    rows = STUDIES[name].rows
    for pattern in patterns:
        if not any(pattern in row.name for row in rows):
            raise make_unknown_name_error("row", pattern, [row.name for row in rows])
    if not patterns:
        return list(rows)
    return [row for row in rows if any(pattern in row.name for pattern in patterns)]


def list_rows(name: str, rows: Sequence[str] = ()) -> Json:
    """Return the rows of study `name` that `rows` selects, each with its published values."""
    listed = [
        {
            "row": row.name,
            **row.split._asdict(),
            "method": row.method,
            "addons": [*row.addons],
            "caveat": row.caveat,
            "notes": [*row.notes],
            "figures": [
                {"figure": figure.label, "published": figure.published} for figure in row.figures
            ],
        }
        for row in select_rows(name, rows)
    ]
    return {"name": name, "title": STUDIES[name].title, "rows": listed}


def list_studies() -> Json:
    """Return the name, title and number of rows of each study."""
    listed = [
        {"name": name, "title": study.title, "rows": len(study.rows)}
        for name, study in STUDIES.items()
    ]
    return {"studies": listed}


def make_row_table(listing: Json) -> Table:
    """Format the result of `list_rows`."""
    cells: list[list[str | Cell]] = [
        [row["row"], figure["figure"], make_number_cell(figure["published"], ".2f")]
        for row in listing["rows"]
        for figure in row["figures"]
    ]
    headers = ["row", "figure", "published"]
    return Table("rows", listing["title"], headers, cells, _format_caveats(listing["rows"]))


def compare_row(row: Row, results_by_row: Mapping[str, Sequence[Json]]) -> list[ComparedFigure]:
    """Return every figure of `row`, given the finished runs of each row by its name."""
    compared = []
    for figure in row.figures:
        candidates = [results_by_row.get(name, []) for name in figure.best_of or [row.name]]
        results = max(candidates, key=_compute_mean_average) if all(candidates) else []
        compared.append(compare_figure(row, figure, results))
    return compared


def _compute_mean_average(results: Sequence[Json]) -> float:
    return fmean(result["average"] for result in results)


def compare_figure(row: Row, figure: Figure, results: Sequence[Json]) -> ComparedFigure:
    """Return our value of `figure` in each of `results`, beside the published one.

    A result that lacks the figure's view, as an older one may, is left out.
    """
    views = [result.get(figure.view) if figure.view else result for result in results]
    scores = [view for view in views if view]
    compared: ComparedFigure = {
        "row": row.name,
        "figure": figure.label,
        "published": figure.published,
        "caveat": row.caveat,
        "notes": [*row.notes],
        "ours": [],
    }
    if figure.measure in SIZE_MEASURES:
        measure_size = SIZE_MEASURES[str(figure.measure)]
        compared["ours"] = [measure_size(run) for run in scores if "head_parameters" in run]
        return compared
    if isinstance(figure.measure, str):
        compared["ours"] = [view[figure.measure] for view in scores]
        return compared
    points = [point for view in scores for point in view["exits"]]
    points = [point for point in points if point["budget"] == figure.measure]
    compared["ours"] = [point["accuracy"] for point in points]
    compared["cost"] = [point["cost"] for point in points]
    compared["test_chosen"] = [point["test_chosen"] for point in points if "test_chosen" in point]
    return compared


def make_comparison_table(name: str, result: Reproduction) -> Table:
    """Format the result of `reproduce` for study `name`."""
    figures = result["figures"]
    headers = ["row", "figure", "ours", "published", "difference"]
    footnotes = _format_caveats(figures)
    if any("cost" in figure for figure in figures):
        headers.append("ours, own threshold")
        footnotes.append(_THRESHOLD_FOOTNOTE)
    title = STUDIES[name].title
    if not result["like_for_like"]:
        title += "; ours is not under the published protocol"
    cells = [_format_figure(figure, result["like_for_like"]) for figure in figures]
    return Table("comparison", title, headers, cells, footnotes)


def _format_figure(figure: ComparedFigure, like_for_like: bool) -> list[str | Cell]:
    label = figure["figure"]
    accuracies = figure["ours"]
    ours = make_mean_cell(accuracies)
    own_threshold: str | Cell = ""
    if "cost" in figure:
        label += ", test-chosen threshold"
        own_threshold = make_mean_cell(accuracies, costs=figure["cost"])
        accuracies = [point["accuracy"] for point in figure["test_chosen"]]
        ours = make_mean_cell(accuracies, costs=[point["cost"] for point in figure["test_chosen"]])
    difference: str | Cell = ""
    if like_for_like and accuracies and figure["published"] and not figure["caveat"]:
        difference = make_number_cell(fmean(accuracies) - figure["published"], "+.2f")
    return [
        figure["row"],
        label,
        ours,
        make_number_cell(figure["published"], ".2f"),
        difference,
        own_threshold,
    ]


def _format_caveats(entries: Sequence[Json | ComparedFigure]) -> list[str]:
    """Return one line for each distinct caveat or note, after the rows that have it."""
    rows_by_text: dict[str, dict[str, None]] = {}
    for entry in entries:
        for text in filter(None, [entry["caveat"], *entry["notes"]]):
            rows_by_text.setdefault(text, {})[entry["row"]] = None
    row_count = len({entry["row"] for entry in entries})
    return [
        text if len(rows) == row_count > 1 else f"{', '.join(rows)}: {text}"
        for text, rows in rows_by_text.items()
    ]
