"""The tables of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

from everlearn.reporting.break_even import (
    find_break_even_cost,
    find_plain_group,
    get_plain_accuracies,
)
from everlearn.reporting.cells import Cell, make_mean_cell, make_number_cell
from everlearn.reporting.groups import RunGroup, find_protocol_differences, group_by_split
from everlearn.reporting.metrics import compute_backward_transfer
from everlearn.storage import Json
from everlearn.text import escape_control_characters

TABLE_NAMES = (
    "comparison",
    "summary",
    "splits",
    "metrics",
    "budgets",
    "break-even",
    "exits",
    "overthinking",
    "drift",
)
INDENT = "  "  # starts the label of a row that belongs to the group above it
VIEW_LABELS = {
    "base": "without DLC",
    "control": "without adapters",
    "trained_heads": "without drift correction",
    "without_tlc": "without TLC",
    "nearest_mean": "nearest mean",
}
# The accuracies that a run may have beside top-1, each with "average" and "last", by their key.
EXTRA_METRICS = {"top5": "top-5", "task_aware": "task-aware", "nme": "NME"}
_AGGREGATES = ("average", "last")
_EMPTY_CELL = Cell("", {})

Row = list[str | Cell]


@dataclass(frozen=True)
class Table:
    """A table, independent of its output format.

    Attributes:
        name: The stem of its file names.
        title: Its heading.
        headers: The column names.
        rows: The cells. A row is padded or truncated to the length of `headers`.
        footnotes: Lines below the table, on the page and in the terminal.
        column_groups: Empty, or for each column the name of the group above its header.
    """

    name: str
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    footnotes: Sequence[str] = ()
    column_groups: Sequence[str] = ()

    def get_cells(self) -> list[list[Cell]]:
        """Return the rows at equal length, with control characters escaped."""
        width = len(self.headers)
        padded_rows = [[*row, *[_EMPTY_CELL] * width][:width] for row in self.rows]
        return [[_normalize_cell(cell) for cell in row] for row in padded_rows]

    def get_full_headers(self) -> list[str]:
        """Return each header after the name of its column group, for a format with one row."""
        groups = self.column_groups or [""] * len(self.headers)
        return [
            escape_control_characters(f"{group}: {header}" if group else header)
            for group, header in zip(groups, self.headers, strict=True)
        ]

    def get_column_spans(self) -> list[tuple[str, int]]:
        """Return the name and the number of columns of each column group."""
        return [(name, len(list(columns))) for name, columns in groupby(self.column_groups)]

    def format_rows(self) -> list[list[str]]:
        """Return the header row and the other rows as plain text."""
        return [self.get_full_headers(), *([cell.text for cell in row] for row in self.get_cells())]


def _normalize_cell(cell: str | Cell) -> Cell:
    if isinstance(cell, str):
        cell = Cell(cell, {"": cell})
    return replace(cell, text=escape_control_characters(cell.text))


def get_extra_metric(view: Json, key: str, aggregate: str) -> float | None:
    """Return the "average" or "last" of the metric `key` in `EXTRA_METRICS`, if `view` has it."""
    return (view.get(key) or {}).get(aggregate)


def get_backward_transfer(view: Json) -> float | None:
    """Return the backward transfer of `view`, if it has an accuracy matrix with an old task."""
    return compute_backward_transfer(view.get("accuracy_by_task", []))


def _find_extra_metrics(groups: Sequence[RunGroup]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    return [
        key
        for key in EXTRA_METRICS
        if any(get_extra_metric(run, key, "last") is not None for run in runs)
    ]


def _make_score_cells(views: Sequence[Json]) -> list[Cell]:
    return [make_mean_cell(view[key] for view in views) for key in (*_AGGREGATES, "forgetting")]


def _make_extra_metric_cell(views: Sequence[Json], key: str, aggregate: str) -> Cell:
    return make_mean_cell(get_extra_metric(view, key, aggregate) for view in views)


def _make_view_label(group: RunGroup, label: str) -> Cell:
    return Cell(INDENT + label, {"": f"{group.name}, {label}"})


def describe_view(key: str) -> str:
    """Return the label of the view `key`. A plugin's own view is labelled with its key."""
    if key.endswith("_without_tlc"):
        return f"{describe_view(key.removesuffix('_without_tlc'))}, {VIEW_LABELS['without_tlc']}"
    return VIEW_LABELS.get(key, key)


def _list_labelled_views(group: RunGroup) -> list[tuple[Cell, list[Json]]]:
    return [
        (_make_view_label(group, describe_view(key)), views)
        for key, views in group.get_views().items()
    ]


def _make_run_count_cell(group: RunGroup) -> Cell:
    text = str(len(group.runs))
    if group.order_count > 1:
        text += f" in {group.order_count} orders"
    return Cell(text, {"": len(group.runs), "_orders": group.order_count})


def _make_exemplar_cell(run: Json) -> Cell:
    is_compressed = bool(run.get("compressed"))
    text = f"{run['exemplars']} compressed" if is_compressed else str(run["exemplars"])
    return Cell(text, {"": run["exemplars"], "_compressed": int(is_compressed)})


def build_summary_table(groups: Sequence[RunGroup], failed: Sequence[Json] = ()) -> Table:
    """Return the main table: a row for each of `groups`, of their views, and of `failed` runs."""
    metric_keys = list(dict.fromkeys([*_find_extra_metrics(groups), "nme"]))

    def make_metric_cells(views: Sequence[Json]) -> list[Cell]:
        return [
            *_make_score_cells(views),
            make_mean_cell(map(get_backward_transfer, views)),
            *(_make_extra_metric_cell(views, key, "last") for key in metric_keys),
        ]

    rows: list[Row] = []
    for group in groups:
        rows.append(
            [
                group.name,
                *make_metric_cells(group.runs),
                make_number_cell(len(group.split.task_sizes)),
                _make_run_count_cell(group),
                make_number_cell(group.first_run["parameters"], ","),
                _make_exemplar_cell(group.first_run),
                make_mean_cell((run["seconds"] for run in group.runs), digits=0),
            ]
        )
        for label, views in _list_labelled_views(group):
            rows.append([label, *make_metric_cells(views)])
        if "by_exit" in group.first_run:
            last_exits = [run["by_exit"][-1] for run in group.runs]
            rows.append([_make_view_label(group, "last exit only"), *_make_score_cells(last_exits)])
    for failure in failed:
        rows.append([Cell(failure["run"], {"": f"{failure['run']}, failed"}), Cell("failed", {})])
    headers = ["run", *_AGGREGATES, "forgot", "BWT", *(EXTRA_METRICS[key] for key in metric_keys)]
    headers += ["tasks", "seeds", "params", "stored", "seconds"]
    return Table("summary", "Accuracy, as the mean ± standard deviation over runs", headers, rows)


def build_split_table(groups: Sequence[RunGroup]) -> Table:
    """Return the table with a row for each method and columns for each split of `groups`."""
    rows: dict[str, Row] = {group.method_name: [group.method_name] for group in groups}
    headers = ["method"]
    column_groups = [""]
    footnotes = [
        "Bold is the best mean among methods with the same split, class orders, backbone, memory "
        "and training budget. A method that shares these with no other is not ranked."
    ]
    for split_name, split_groups in group_by_split(groups).items():
        split_headers = [*_AGGREGATES, "runs"]
        headers += split_headers
        column_groups += [split_name] * len(split_headers)
        cells_by_method = {
            group.method_name: _make_ranked_cells(group, split_groups) for group in split_groups
        }
        for method_name, row in rows.items():
            row += cells_by_method.get(method_name, [_EMPTY_CELL] * len(split_headers))
        differences = find_protocol_differences(split_groups)
        if differences:
            footnotes.append(f"On {split_name}, the rows differ in: {', '.join(differences)}.")
    title = "Methods by split, as the mean ± standard deviation over seeds and class orders"
    return Table("splits", title, headers, list(rows.values()), footnotes, column_groups)


def _make_ranked_cells(group: RunGroup, split_groups: Sequence[RunGroup]) -> list[Cell]:
    """Return the cells of `group`. One is bold if no comparable group displays a higher mean."""
    comparable_groups = [
        other
        for other in split_groups
        if other is not group and not find_protocol_differences([group, other])
    ]
    cells = []
    for key in _AGGREGATES:
        other_means = [_compute_displayed_mean(other, key) for other in comparable_groups]
        is_best = bool(other_means) and _compute_displayed_mean(group, key) >= max(other_means)
        cells.append(replace(make_mean_cell(run[key] for run in group.runs), is_bold=is_best))
    return [*cells, _make_run_count_cell(group)]


def _compute_displayed_mean(group: RunGroup, key: str) -> float:
    return round(fmean(run[key] for run in group.runs), 2)


def build_metric_tables(groups: Sequence[RunGroup]) -> Iterator[Table]:
    """Yield the table of the `EXTRA_METRICS` that any of `groups` has."""
    columns = [(key, aggregate) for key in _find_extra_metrics(groups) for aggregate in _AGGREGATES]
    if not columns:
        return
    rows: list[Row] = [
        [group.name, *(_make_extra_metric_cell(group.runs, *column) for column in columns)]
        for group in groups
    ]
    headers = ["run", *(aggregate for _, aggregate in columns)]
    column_groups = ["", *(EXTRA_METRICS[key] for key, _ in columns)]
    yield Table("metrics", "Other accuracies", headers, rows, column_groups=column_groups)


def build_budget_tables(groups: Sequence[RunGroup]) -> Iterator[Table]:
    """Yield the table of accuracy by compute budget, if any of `groups` has early exits."""
    exit_groups = [group for group in groups if "exits" in group.first_run]
    if not exit_groups:
        return
    rows: list[Row] = []
    for group in exit_groups:
        rows.append([group.name, *_make_budget_cells(group.runs)])
        for label, views in _list_labelled_views(group):
            if "exits" in views[0]:
                rows.append([label, *_make_budget_cells(views)])
    budgets = [str(point["budget"]) for point in exit_groups[0].first_run["exits"]]
    title = "Last accuracy (and realised cost) by compute budget"
    yield Table("budgets", title, ["run", *budgets], rows)


def _make_budget_cells(views: Sequence[Json]) -> Iterator[Cell]:
    for points in zip(*(view["exits"] for view in views), strict=True):
        costs = [point["cost"] for point in points]
        yield make_mean_cell((point["accuracy"] for point in points), costs=costs)


def build_break_even_tables(groups: Sequence[RunGroup]) -> Iterator[Table]:
    """Yield the cost at which each of `groups` with exits matches its plain counterpart."""
    rows: list[Row] = []
    for group in groups:
        plain_group = find_plain_group(group, groups)
        if not plain_group:
            continue
        for key, views in group.get_all_views().items():
            if "curve" in views[0]:
                label = _make_view_label(group, describe_view(key)) if key else group.name
                accuracies = get_plain_accuracies(plain_group, key)
                costs = [
                    _make_break_even_cell(views, curve_key, fmean(accuracies))
                    for curve_key in ("curve", "test_chosen_curve")
                ]
                rows.append([label, make_mean_cell(accuracies), *costs])
    if rows:
        title = "The least measured cost at which early exits match the plain network's accuracy"
        headers = ["run", "plain last", "own threshold", "test-chosen threshold"]
        footnotes = []
        if any(group.settings.get("mirror") for group in groups):
            footnotes.append(
                "With mirror, the plain accuracy includes flipped images, at a cost of up to 2."
            )
        yield Table("break-even", title, headers, rows, footnotes)


def _make_break_even_cell(views: Sequence[Json], curve_key: str, accuracy: float) -> Cell:
    if not all(curve_key in view for view in views):
        return make_number_cell(None)
    cost = find_break_even_cost(views, curve_key, accuracy)
    return Cell("not reached", {"": None}) if cost is None else make_number_cell(cost, ".2f")


def build_exit_tables(groups: Sequence[RunGroup]) -> Iterator[Table]:
    """Yield the tables of each exit's accuracy and of overthinking, if `groups` have exits."""
    exit_rows: list[Row] = []
    overthinking_rows: list[Row] = []
    for group in groups:
        if "by_exit" not in group.first_run:
            continue
        scores_by_exit = zip(*(run["by_exit"] for run in group.runs), strict=True)
        for number, scores in enumerate(scores_by_exit, 1):
            cost = make_number_cell(scores[0]["cost"], ".2f")
            exit_rows.append([group.name, str(number), cost, *_make_score_cells(scores)])
        oracle = make_mean_cell(run["oracle"] for run in group.runs)
        gap = make_mean_cell(run["oracle"] - run["by_exit"][-1]["last"] for run in group.runs)
        overthinking_rows.append([group.name, oracle, gap])
    if exit_rows:
        headers = ["run", "exit", "cost", *_AGGREGATES, "forgot"]
        yield Table("exits", "Accuracy of each exit", headers, exit_rows)
        title = "Overthinking: the accuracy of an oracle over all exits, minus the last exit's"
        headers = ["run", "some exit", "overthinking"]
        yield Table("overthinking", title, headers, overthinking_rows)


def build_drift_tables(groups: Sequence[RunGroup]) -> Iterator[Table]:
    """Yield the table of feature drift in the first run of each of `groups` that measured it."""
    rows: list[Row] = []
    for group in groups:
        for task, drift in enumerate(group.first_run["analysis"]["drift"], 1):
            if drift and "memory" in drift:
                rows.append([group.name, str(task), *_make_drift_cells(drift)])
    if rows:
        headers = ["run", "task", "drift, exemplars", "drift, test", "KL", "Γ", "δ", "ε"]
        title = "Drift of the old classes' features: a diagnostic, not a bound"
        yield Table("drift", title, headers, rows)


def _make_drift_cells(drift: Json) -> list[Cell]:
    on_memory = drift["memory"]
    on_test = drift["test"]
    return [
        make_number_cell(on_memory["features"], ".3f"),
        make_number_cell(on_test["features"], ".3f"),
        make_number_cell(on_test["divergence"], ".3g"),
        make_number_cell(on_test["gamma"], ".3g"),
        make_number_cell(on_test["least_probability"], ".3g"),
        make_number_cell(abs(on_test["divergence"] - on_memory["divergence"]), ".3g"),
    ]


def build_tables(groups: Sequence[RunGroup], failed: Sequence[Json]) -> list[Table]:
    """Return every table that applies to `groups` and the `failed` runs, the main table first."""
    return [
        build_summary_table(groups, failed),
        build_split_table(groups),
        *build_metric_tables(groups),
        *build_budget_tables(groups),
        *build_break_even_tables(groups),
        *build_exit_tables(groups),
        *build_drift_tables(groups),
    ]
