"""The tables, figures and page of a report."""

import csv
import io
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from helpers import QUICK_SETTINGS, make_dataset

import everlearn
from everlearn import UserError
from everlearn.reporting.break_even import get_plain_accuracies
from everlearn.reporting.cells import make_mean_cell
from everlearn.reporting.dlc_plots import draw_dlc_bars
from everlearn.reporting.exit_plots import draw_exits_by_task
from everlearn.reporting.groups import group_runs, load_results
from everlearn.reporting.latex import escape_latex
from everlearn.reporting.metrics import compute_backward_transfer, compute_forgetting
from everlearn.reporting.output_kinds import get_report_kind
from everlearn.reporting.plots import build_plots
from everlearn.reporting.summary import summarize_results
from everlearn.reporting.table_formats import format_csv, format_latex, format_markdown
from everlearn.reporting.tables import (
    TABLE_NAMES,
    Table,
    build_break_even_tables,
    build_split_table,
    build_summary_table,
)

FIRST_RELEASE_RUN = Path(__file__).parents[1] / "stored/ab4f565/run"
SPECIAL_NAME = r"=a_b|c% & $x$ \input{d} <i>é林±: *"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Trained runs: two seeds with every add-on and analysis, and one seed of two other plans."""
    root = tmp_path_factory.mktemp("runs")
    data = make_dataset("abcd")
    settings = QUICK_SETTINGS | {"epochs": 1}
    options = {"methods": ["icarl"], "addons": ["dlc", "exits"], "analyse": True}
    everlearn.run(data, root / "icarl", seeds=[0, 1], settings=settings, **options)
    everlearn.run(data, root / "plain", methods=["icarl"], addons=["dlc"], settings=settings)
    everlearn.run(data, root / "der", methods=["der"], settings=settings)
    return root


@pytest.fixture(scope="module")
def report_directory(run_directory, tmp_path_factory):
    """The page and files of `run_directory`, with special characters in the data set's name."""
    runs, _ = load_results(run_directory)
    directory = tmp_path_factory.mktemp("report")
    write_results(directory, [run | {"data_name": SPECIAL_NAME} for run in runs * 2])
    with pytest.warns(UserWarning, match="missing from font"):
        assert everlearn.report(directory, directory / "r.html", files=directory / "files") == []
    return directory


def make_run(method="wa", last=50.0, task_sizes=(2, 2), seed=0, settings=(), **fields):
    """Return a result in the format of the first release, with 100% on all but the last task."""
    (run,) = json.loads((FIRST_RELEASE_RUN / "results.json").read_text())["runs"]
    task_count = len(task_sizes)
    accuracy = [100.0] * (task_count - 1) + [last]
    run["settings"] |= {"method": method, "seed": seed, "base": task_sizes[0], "inc": task_sizes[1]}
    run["settings"] |= dict(settings)
    for key in ("parameters", "macs", "latency", "drift"):
        run["analysis"][key] = run["analysis"][key][:1] * task_count
    return run | {
        "method": method,
        "seed": seed,
        "classes": [["name"] * size for size in task_sizes],
        "accuracy": accuracy,
        "accuracy_by_task": [[value] * count for count, value in enumerate(accuracy, 1)],
        "average": statistics.fmean(accuracy),
        "last": last,
        "data_name": "toy",
        **fields,
    }


def write_results(directory, runs, failed=()):
    document = {"format": 1, "runs": runs, "failed": list(failed)}
    (directory / "results.json").write_text(json.dumps(document))


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def find_bold_methods(runs):
    """Return the methods whose last accuracy is bold, in a report with one split."""
    rows = build_split_table(group_runs(runs)).get_cells()
    return [row[0].text for row in rows if row[2].is_bold]


def test_backward_transfer_is_relative_to_the_initial_accuracy_and_forgetting_to_the_peak():
    matrix = [[80], [90, 70], [60, 75, 50]]
    assert compute_backward_transfer(matrix) == (-20 + 5) / 2
    assert compute_forgetting(matrix) == (30 + 0) / 2
    assert compute_backward_transfer(matrix[:1]) is None


def test_page_has_the_mean_the_deviation_and_every_figure(run_directory, report_directory):
    page = BeautifulSoup((report_directory / "r.html").read_bytes(), "html.parser")
    averages = [run["average"] for run in load_results(run_directory / "icarl")[0]]
    assert f"{statistics.mean(averages):.2f} ± {statistics.stdev(averages):.2f}" in page.table.text
    assert [image["src"][:22] for image in page("img")] == ["data:image/png;base64,"] * 9
    assert not page(["script", "link"])
    split_table = page.find(id="splits")
    assert split_table.find(colspan="3").text == f"{SPECIAL_NAME} B2 Inc2, 2 tasks"
    assert len(split_table("b")) >= 2


def test_every_written_file_is_recognized_as_a_report_file(report_directory):
    paths = list((report_directory / "files").iterdir())
    assert {path.stem for path in paths} > set(TABLE_NAMES) - {"comparison"}
    assert {"summary.tex", "budgets.md", "drift.csv", "compute.pdf"} < {path.name for path in paths}
    assert [path.name for path in paths if not get_report_kind(path).matches(path)] == []


def test_a_table_of_the_first_release_is_replaced(tmp_path):
    path = tmp_path / "r.csv"
    header = "run,average,last,forgot,NME,tasks,seeds,params,stored,seconds\r\n"
    path.write_text(header, encoding="utf-8-sig")
    everlearn.report(FIRST_RELEASE_RUN, path)
    (row,) = parse_csv(path.read_text("utf-8"))
    assert (row["run"], row["last"], row["BWT"]) == ("balanced", "75.0", "-50.0")
    assert "top-5" not in row


def test_every_csv_field_but_the_label_is_a_number(report_directory):
    for path in (report_directory / "files").glob("*.csv"):
        header, *rows = csv.reader(io.StringIO(path.read_text("utf-8-sig")))
        assert len(set(header)) == len(header)
        assert not any(name.startswith("=") for name in header)
        assert len({tuple(row[:2]) for row in rows}) == len(rows)
        assert [float(field) for row in rows for field in row[1:] if field]


def test_csv_has_unrounded_means_deviations_and_counts(tmp_path):
    runs = [make_run(last=last, seed=seed) for seed, last in enumerate([10.0, 20.0, 20.0])]
    write_results(tmp_path, runs, failed=[{"run": "=bic-seed0", "error": "diverged"}])
    everlearn.report(tmp_path, tmp_path / "r.csv")
    row, failure = parse_csv((tmp_path / "r.csv").read_text("utf-8"))
    assert float(row["last"]) == pytest.approx(50 / 3, abs=1e-12)
    assert float(row["last_std"]) == pytest.approx((100 / 3) ** 0.5)
    assert float(row["BWT"]) == pytest.approx(50 / 3 - 100)
    assert (row["last_count"], row["params"]) == ("3", "22036")
    assert (failure["run"], failure["average"]) == ("'=bic-seed0, failed", "")


def test_metrics_and_views_are_averaged_over_the_runs_that_have_them(tmp_path):
    scores = {"accuracy": [90, 80], "average": 85, "last": 80}
    runs = [
        make_run(seed=0),
        make_run(seed=1, top5=scores, task_aware=scores | {"last": 70}),
        make_run("icarl", nearest_mean=make_run(last=60), own_without_tlc=make_run(last=65)),
    ]
    write_results(tmp_path, runs)
    everlearn.report(tmp_path, tmp_path / "r.csv")
    rows = {row["run"]: row for row in parse_csv((tmp_path / "r.csv").read_text("utf-8"))}
    assert [rows["wa"][key] for key in ("top-5", "top-5_count", "task-aware")] == [
        "80.0",
        "1",
        "70.0",
    ]
    assert rows["icarl"]["top-5"] == ""
    assert rows["icarl, nearest mean"]["BWT"] == "-40.0"
    assert rows["icarl, own, without TLC"]["last"] == "65.0"
    wa, icarl = summarize_results(tmp_path)["groups"]
    assert wa["top5"]["average"] == {"mean": 85, "std": None, "count": 1}
    assert icarl["nearest_mean"]["last"]["mean"] == 60


def test_split_table_has_a_row_for_each_method_and_the_best_of_each_split_in_bold():
    runs = [
        make_run("wa", last=50),
        make_run("wa", last=70, settings={"order_seed": 1}),
        make_run("bic", last=40),
        make_run("bic", last=42, settings={"order_seed": 1}),
        make_run("wa", last=10, task_sizes=(2, 1, 1), settings={"backbone": "ours"}),
        make_run("bic", last=40, task_sizes=(2, 1, 1), settings={"backbone": "ours"}),
        make_run("der", last=25, task_sizes=(2, 1, 1), settings={"backbone": "ours"}),
    ]
    groups = group_runs(runs)
    table = build_split_table(groups)
    header, _, *rows = format_markdown(table).splitlines()
    assert "| toy B2 Inc2, 2 tasks: runs | toy B2 Inc1, 3 tasks: average |" in header
    assert rows == [
        "| wa | **80.00 ± 7.07** | **60.00 ± 14.14** | 2 in 2 orders | 70.00 | 10.00 | 1 |",
        "| bic | 70.50 ± 0.71 | 41.00 ± 1.41 | 2 in 2 orders | **80.00** | **40.00** | 1 |",
        "| der |  |  |  | 75.00 | 25.00 | 1 |",
    ]
    assert r"wa & \textbf{80.00 $\pm$ 7.07} &" in format_latex(table)
    assert groups[0].name == "wa on toy B2 Inc2, 2 tasks"


@pytest.mark.parametrize(
    "difference",
    [{"memory": 500}, {"backbone": "ours"}, {"order_seed": 7}, {"first.epochs": 99}],
    ids=str,
)
def test_a_method_with_another_protocol_is_not_ranked(difference):
    runs = [make_run("wa", 50), make_run("bic", 40), make_run("der", 90, settings=difference)]
    assert find_bold_methods(runs) == ["wa"]
    assert "the rows differ in" in build_split_table(group_runs(runs)).footnotes[-1]


def test_each_memory_size_has_its_own_best_and_a_method_without_exemplars_competes_with_all():
    runs = [
        make_run(method, last + memory, settings={"memory": memory})
        for memory in (10, 40)
        for method, last in (("wa", 20), ("bic", 10))
    ]
    assert find_bold_methods(runs) == ["wa (memory=10)", "wa (memory=40)"]
    assert find_bold_methods([*runs, make_run("lwf", 35, exemplars=0)]) == ["wa (memory=40)"]


def test_hyperparameter_variants_are_ranked_and_displayed_ties_are_both_bold():
    runs = [make_run(last=50 + rate / 100, settings={"later.lr": rate}) for rate in (0.1, 0.2)]
    runs.append(make_run("bic", 40))
    assert find_bold_methods(runs) == ["wa (later.lr=0.1)", "wa (later.lr=0.2)"]


def test_different_splits_are_never_averaged_and_have_distinct_names():
    runs = [
        make_run(task_sizes=(2, 2, 1, 3)),
        make_run(task_sizes=(2, 2, 3, 1)),
        make_run(task_sizes=(2, 2, 2, 1)),
        make_run(),
        make_run(settings={"validate": True}),
        make_run(settings={"data_hash": "0" * 24}, data_name=None),
        make_run(settings={"data_hash": "0" * 12 + "1" * 12}, data_name=None),
    ]
    names = [group.split_name for group in group_runs(runs)]
    assert len(set(names)) == len(runs)
    assert names[:3:2] == ["toy 2+2+1+3 classes", "toy B2 Inc2, 4 tasks, the last of 1"]


def test_explicit_class_orders_are_averaged():
    orders = [{"order_seed": None, "class_order": name} for name in ("a", "b", "b")]
    runs = [make_run(settings=order) for order in orders] + [make_run()]
    (row,) = build_summary_table(group_runs(runs)).format_rows()[1:]
    assert "3 in 3 orders" in row


def test_runs_that_are_not_comparable_are_named_and_reported(run_cli, tmp_path):
    write_results(tmp_path, [make_run(), make_run(settings={"memory": 12, "later.most_images": 9})])
    status, _, stderr = run_cli("report", tmp_path, "--out", tmp_path / "r.csv")
    assert status == 0
    assert "not comparable in their memory: 24, 12" in stderr
    assert "not comparable in their image limit per stage: 0, 9" in stderr
    assert [row["run"] for row in parse_csv((tmp_path / "r.csv").read_text("utf-8"))] == [
        "wa (memory=24, later.most_images=0)",
        "wa (memory=12, later.most_images=9)",
    ]


@pytest.mark.parametrize(
    ("directory", "output_name", "cause"),
    [(Path("none"), "r.html", "no results.json"), (FIRST_RELEASE_RUN, "r.doc", "End it in")],
)
def test_invalid_paths_are_refused(tmp_path, directory, output_name, cause):
    with pytest.raises(UserError, match=cause):
        everlearn.report(tmp_path / directory, tmp_path / output_name)


def test_text_is_escaped_in_every_format():
    table = Table("t", "", ["run", "last"], [["=a_b|c%", make_mean_cell([-1, -3])]])
    assert format_markdown(table).splitlines()[2] == r"| =a\_b\|c% | -2.00 ± 1.41 |"
    assert r"=a\_b\textbar{}c\% & $-$2.00 $\pm$ 1.41 \\" in format_latex(table)
    assert format_csv(table).splitlines()[1].startswith("'=a_b|c%,-2.0,1.41")
    assert escape_latex("e\u0301 Γ 林 a--b") == r"\'{e} $\Gamma$ {[}U+6797] a-{}-b"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_compiles_every_table_and_any_text(report_directory, tmp_path):
    tables = [path.read_text("ascii") for path in (report_directory / "files").glob("*.tex")]
    characters = [*map(chr, [*range(0x500), *range(0x1E00, 0x2200)]), "林", "😀", "\udce9"]
    for start in range(0, len(characters), 50):
        chunk = characters[start : start + 50]
        rows = [[f"{character}1", character * 2] for character in chunk]
        groups = ["", "".join(chunk)]
        tables.append(format_latex(Table("t", "", chunk[:2], rows, column_groups=groups)))
    preamble = r"\documentclass{article}\usepackage{booktabs}\tracinglostchars=3\begin{document}"
    (tmp_path / "paper.tex").write_text(
        "\n\n".join([preamble, *tables, r"\end{document}"]), "ascii"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]


def test_every_line_of_every_figure_has_a_legend_entry(run_directory):
    def get_style(line):
        return line.get_marker(), line.get_linestyle(), line.get_color()

    figures = {
        plot.name: plot.figure for plot in build_plots(group_runs(load_results(run_directory)[0]))
    }
    for name in ("accuracy", "compute", "size", "growth", "drift"):
        (legend,) = figures[name].legends
        styles = {get_style(line) for axes in figures[name].axes for line in axes.lines}
        assert styles == set(map(get_style, legend.get_lines()))
    assert [text.get_text() for text in figures["accuracy"].legends[0].texts] == [
        "der",
        "icarl+dlc+exits",
        "icarl+dlc+exits, without DLC",
        "icarl+dlc",
        "icarl+dlc, without DLC",
        "± 1 standard deviation",
    ]


def test_each_split_has_a_panel_with_classes_seen_on_the_x_axis():
    groups = group_runs([make_run(task_sizes=(5, 3, 2)), make_run(task_sizes=(5, 5))])
    uneven, even = build_plots(groups)[0].figure.axes
    assert list(uneven.lines[0].get_xdata()) == list(uneven.get_xticks()) == [5, 8, 10]
    assert list(even.lines[0].get_xdata()) == [5, 10]
    assert uneven.get_xlabel() == "classes seen"


def test_many_lines_differ_without_color_and_their_legend_fits():
    names = [f"_method {index} " + "long name " * index for index in range(25)]
    figure = build_plots(group_runs([make_run(name) for name in names]))[0].figure
    (axes,) = figure.axes
    assert len({(line.get_marker(), line.get_linestyle()) for line in axes.lines}) == 25
    figure.draw_without_rendering()
    (legend,) = figure.legends
    bounds = legend.get_window_extent()
    assert len(legend.texts) == 25
    assert figure.bbox.contains(*bounds.min)
    assert figure.bbox.contains(*bounds.max)
    assert not bounds.overlaps(axes.get_tightbbox())


def make_exit_run(accuracies, **options):
    """Return a run with exits whose curves have `accuracies` at the costs 0.25, 0.5 and 1."""
    curve = [list(point) for point in zip((0.25, 0.5, 1.0), accuracies, strict=True)]
    view = {"accuracy_by_task": [], "curve": curve}
    settings = {"addons": ["exits"]}
    return make_run(settings=settings, curve=curve, nearest_mean=view, **options)


def test_the_break_even_cost_is_where_the_mean_curve_reaches_the_plain_accuracy():
    exit_runs = [make_exit_run([55, 52, 60]), make_exit_run([35, 48, 60], seed=1)]
    others = [make_run("icarl", 10), make_run(last=10, settings={"memory": 7})]
    assert not list(build_break_even_tables(group_runs(exit_runs + others)))
    plain_run = make_run(last=50, nme={"last": 61})
    (table,) = build_break_even_tables(group_runs([*exit_runs, *others, plain_run]))
    assert [row[1:] for row in table.format_rows()[1:]] == [
        ["50.00", "0.50", "n/a"],
        ["61.00", "not reached", "n/a"],
    ]


def test_a_view_without_tlc_is_compared_with_the_plain_trained_heads():
    trained_heads = {"accuracy_by_task": [], "last": 40}
    (group,) = group_runs([make_run(last=50, trained_heads=trained_heads)])
    assert get_plain_accuracies(group, "") == [50]
    assert get_plain_accuracies(group, "without_tlc") == [40]


def test_the_paper_figures_show_the_recorded_values(run_directory):
    runs, _ = load_results(run_directory)
    run = next(run for run in runs if run["method"] == "icarl")
    groups = group_runs([run])
    accuracy_axes, _, share_axes = draw_exits_by_task(groups).axes[:3]
    expected = [scores["accuracy_by_task"][-1] for scores in run["by_exit"]]
    assert [line.get_ydata().tolist() for line in accuracy_axes.lines] == expected
    (point,) = [point for point in run["exits"] if point["budget"] == 0.75]
    last_exit_shares = [shares[-1] for shares in point["exit_shares_by_task"]]
    heights = [bar.get_height() for bar in share_axes.containers[-1]]
    assert heights == pytest.approx(last_exit_shares)
    widths = [bar.get_width() for bar in draw_dlc_bars(groups).axes[1].patches]
    assert widths == [run["base"]["last"], run["last"]]
