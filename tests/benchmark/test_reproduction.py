"""The start of a reproduction: its time estimate, its budget check and its rows' settings."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import SimulatedKill, make_dataset, read_directory_files

import everlearn
from everlearn import Dataset, Images, Progress, UserError
from everlearn.benchmark import estimates, published
from everlearn.benchmark.comparison import (
    compare_figure,
    compare_row,
    make_comparison_table,
    select_rows,
)
from everlearn.benchmark.studies.rows import Figure

SMALL_SETTINGS = {"backbone": "mini", "first.batch_size": 4, "later.batch_size": 4}
# With these, a method's rows on every data set have equal plans, and share one dry run.
SMALL_SETTINGS |= {"augment.shift": 0, "augment.brightness": 0, "augment.resized_crop": False}


class StopAtFirstRun(Progress):
    def time_estimated(self, seconds):
        self.seconds = seconds

    def run_started(self, name, finished_tasks, tasks):
        raise SimulatedKill


@pytest.fixture(scope="module")
def datasets():
    generator = torch.Generator().manual_seed(0)
    by_name = {}
    for name, (class_count, _, _) in published.DATASET_SIZES.items():
        shape = (class_count, 8, 8, 3)
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        images = Images.from_arrays(pixels, torch.arange(class_count))
        by_name[name] = Dataset(images, images)
    return by_name


@pytest.fixture(autouse=True)
def _small_estimate_images(monkeypatch):
    for name, (class_count, images_per_class, _) in published.DATASET_SIZES.items():
        monkeypatch.setitem(published.DATASET_SIZES, name, (class_count, images_per_class, 8))


def start_study(name, output_directory, datasets, settings=SMALL_SETTINGS, **options):
    """Check and estimate the rows, and return the estimates once the first row has started."""
    progress = StopAtFirstRun()
    with pytest.raises(SimulatedKill):
        everlearn.reproduce(
            name, output_directory, data=datasets, settings=settings, progress=progress, **options
        )
    return getattr(progress, "seconds", None)


@pytest.mark.parametrize("name", published.STUDIES)
@pytest.mark.usefixtures("shallow_backbone")
def test_every_row_of_every_study_starts(name, datasets, tmp_path):
    seconds = start_study(name, tmp_path, datasets)
    assert list(seconds) == [row.name for row in published.STUDIES[name].rows]
    assert min(seconds.values()) > 0


@pytest.mark.parametrize("diverging", [{"first.lr": 1e30}, {"icarl.distillation": 1e38}])
def test_divergence_on_synthetic_images_does_not_fail_the_estimate(diverging, datasets, tmp_path):
    rows = ["cifar100-b10inc10-icarl"]
    seconds = start_study("dlc-table1", tmp_path, datasets, SMALL_SETTINGS | diverging, rows=rows)
    assert seconds["cifar100-b10inc10-icarl+dlc"] > 0


def test_a_run_starts_when_the_estimate_runs_out_of_memory(datasets, tmp_path, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(estimates, "prepare_task", raise_out_of_memory)
    with pytest.warns(UserWarning, match="no time estimate.*out of memory"):
        start_study("dlc-table1", tmp_path, datasets, rows=["cifar100-b10inc10-wa"])


def test_divergence_on_synthetic_images_does_not_fail_the_budget_check(tmp_path):
    settings = SMALL_SETTINGS | {"epochs": 1, "icarl.distillation": 1e38}
    results = everlearn.run(
        make_dataset(), tmp_path, methods=["icarl"], settings=settings, budget="1MB", tasks=1
    )
    assert len(results["runs"][0]["accuracy"]) == 1


def test_the_users_epochs_override_a_rows_schedule(datasets, tmp_path):
    rows = ["cifar100-b10inc10-bic+exits"]
    start_study("exits-table", tmp_path, datasets, SMALL_SETTINGS | {"epochs": 2}, rows=rows)
    (record,) = tmp_path.glob("*/*/run.json")
    settings = json.loads(record.read_text())["settings"]
    assert (settings["first.epochs"], settings["later.epochs"]) == (2, 2)
    assert settings["first.momentum"] == 0


def test_a_doubled_row_has_the_epochs_of_both_phases(datasets, tmp_path):
    start_study("dlc-baselines", tmp_path, datasets, rows=["cifar100-b10inc10-replay-doubled"])
    (record,) = tmp_path.glob("*/*/run.json")
    settings = json.loads(record.read_text())["settings"]
    assert (settings["first.epochs"], settings["later.epochs"]) == (200 + 70, 2 * 70)


@pytest.mark.parametrize(("normal_average", "expected"), [(70, [70, 40]), (50, [60, 45])])
def test_the_better_schedule_is_compared(normal_average, expected):
    normal, doubled = select_rows("dlc-baselines", ["cifar100-b10inc10-wa"])
    results = {doubled.name: [{"average": 60, "last": 45}]}
    assert [figure["ours"] for figure in compare_row(doubled, results)] == [[60], [45], [], []]
    results[normal.name] = [{"average": normal_average, "last": 40}]
    compared = compare_row(doubled, results)[2:]
    assert [figure["ours"][0] for figure in compared] == expected
    assert [figure["published"] for figure in compared] == [65.82, 51.80]


def test_sizes_are_counted_as_the_paper_counts_them():
    run = {"average": 0, "last": 0, "memory_bytes": 7327 * 3072, "backbone_parameters": 463_504}
    run |= {"parameters": 606_440, "head_parameters": 70_600}
    for name, digits in (("dlc-table1", (2, 2)), ("dlc-table2", (2, 1))):
        (row,) = select_rows(name, ["cifar100-b10inc10-wa+dlc"])
        for figure, count in zip(compare_row(row, {row.name: [run]})[-2:], digits, strict=True):
            assert round(figure["ours"][0], count) == figure["published"]


def test_a_foreign_report_is_refused_before_training(datasets, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="is not replaced"):
        start_study("dlc-gate", tmp_path, datasets)
    assert read_directory_files(tmp_path) == {tmp_path / "report.html": b"mine"}


def test_list_gives_the_published_values(run_cli):
    command = ["reproduce", "dlc-table1", "--row", "cifar100-b10inc10-wa", "--list"]
    (row,) = json.loads(run_cli(*command, "--json")[1])["rows"]
    assert [figure["published"] for figure in row["figures"][:4]] == [65.82, 51.80, 66.79, 52.70]
    assert "66.79" in run_cli(*command)[1]


def test_a_budget_figure_is_compared_at_the_test_chosen_threshold():
    rows = published.STUDIES["exits-table"].rows
    row = next(row for row in rows if row.name == "cifar100-b10inc10-lwf+exits")
    figure = Figure("budget 1", None, 1, 30.0)
    old_point = {"budget": 1, "cost": 0.9, "accuracy": 20.0}
    point = old_point | {"test_chosen": {"cost": 1.0, "accuracy": 31.0}}
    figures = [
        compare_figure(replace(row, caveat=caveat), figure, [{"exits": [scores]}])
        for scores, caveat in ((point, ""), (point, "Another loss."), (old_point, ""))
    ]
    table = make_comparison_table("exits-table", {"figures": figures, "like_for_like": True})
    assert [cells[2:] for cells in table.format_rows()[1:]] == [
        ["31.00 (1.00)", "30.00", "+1.00", "20.00 (0.90)"],
        ["31.00 (1.00)", "30.00", "", "20.00 (0.90)"],
        ["n/a", "30.00", "", "20.00 (0.90)"],
    ]
    assert f"{row.name}: Another loss." in table.footnotes
    assert "three seeds" in table.footnotes[0]
