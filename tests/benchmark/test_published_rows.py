"""Running the rows of a published table, and reporting them beside the published values."""

import json

import pytest
import torch
from helpers import QUICK_SETTINGS

import everlearn
from everlearn import Dataset, Images, Plan, Progress
from everlearn.benchmark.published import STUDIES
from everlearn.reporting import page
from everlearn.reporting.plots import build_plots


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("name", STUDIES)
def test_every_published_row_is_a_valid_plan_with_a_unique_directory(name, recipe):
    rows = STUDIES[name].rows
    for row in rows:
        paper_settings = row.paper_settings if recipe == "paper" else {}
        Plan.resolve(
            row.method, row.addons, recipe, {}, defaults={**paper_settings, **row.settings}
        )
    assert len({row.name for row in rows}) == len(rows)


def test_chosen_rows_are_estimated_run_compared_and_resumed(tmp_path, monkeypatch):
    # Every figure is built, but only one is rendered. test_report.py renders them all.
    monkeypatch.setattr(page, "build_plots", lambda groups: build_plots(groups)[:1])

    def make_random_images(count):
        labels = torch.arange(100).repeat(count)
        return Images.from_arrays(
            torch.randint(256, (len(labels), 8, 8, 3), dtype=torch.uint8), labels
        )

    events = []

    class Recorder(Progress):
        def time_estimated(self, seconds):
            events.append(seconds)

        def epoch_ended(self, *_):
            events.append("epoch")

    options = {
        "recipe": "fast",
        "tasks": 2,
        "settings": QUICK_SETTINGS | {"epochs": 1},
        "progress": Recorder(),
        "rows": ["cifar100-b10inc10-wa"],
        "data": {"cifar100": Dataset(make_random_images(4), make_random_images(1))},
    }
    result = everlearn.reproduce("dlc-table1", tmp_path, **options)
    assert events[0]["cifar100-b10inc10-wa+dlc"] > 0
    published = [figure["published"] for figure in result["figures"]]
    assert published == [65.82, 51.80, 66.79, 52.70, None, None, 0.07, 0.46]
    (ours,) = json.loads((tmp_path / "cifar100-b10inc10-wa+dlc/results.json").read_text())["runs"]
    assert [figure["ours"] for figure in result["figures"]][1::2] == [
        [ours["base"]["last"]],
        [ours["last"]],
        [ours["control"]["last"]],
        [21_840 / 1e6],
    ]
    assert "not under the published protocol" in (tmp_path / "report.html").read_text("utf-8")

    events.clear()
    assert everlearn.reproduce("dlc-table1", tmp_path, **options)["figures"] == result["figures"]
    assert events == [{"cifar100-b10inc10-wa+dlc": 0}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("dlc-tabel1", "Did you mean dlc-table1?"),
        ("dlc-table2 --row dr", "Unknown row"),
        ("dlc-table1 --row imagenet100", "need ImageNet"),
        ("dlc-table1 --data cifar=x", "Did you mean cifar100?"),
    ],
)
def test_an_invalid_reproduction_is_refused_with_its_cause(run_cli, tmp_path, arguments, cause):
    status, _, stderr = run_cli("reproduce", *arguments.split(), "--out", tmp_path / "out")
    assert (status, cause in stderr) == (2, True)
    assert not (tmp_path / "out").exists()
