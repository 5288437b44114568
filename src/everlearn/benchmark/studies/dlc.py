"""The DLC paper's experiments, and the values that it prints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from everlearn.benchmark.studies.rows import (
    CIFAR_B10,
    Figure,
    Row,
    Split,
    Study,
    make_score_figures,
)

_SPLITS = (
    Split("cifar100", 5, 5),
    CIFAR_B10,
    Split("cifar100", 50, 10),
    Split("tiny-imagenet", 40, 40),
    Split("imagenet100", 50, 10),
)
# Average/last on each of the splits: the method alone, and then with DLC.
_TABLE_1 = {
    "replay": (
        "58.28/38.20 56.82/39.31 51.08/40.88 51.46/37.79 55.22/43.16",
        "58.76/38.69 59.24/41.81 53.72/43.61 51.65/38.66 59.76/49.62",
    ),
    "icarl": (
        "59.40/39.94 59.67/41.29 55.94/44.44 52.32/36.22 62.72/53.55",
        "59.54/41.63 60.06/44.31 56.61/46.35 53.28/39.20 65.03/54.06",
    ),
    "bic": (
        "56.45/32.77 61.14/42.58 53.45/36.04 54.12/39.68 66.02/49.82",
        "58.27/41.07 61.87/43.65 54.46/46.23 54.86/43.09 71.53/57.24",
    ),
    "wa": (
        "62.72/45.96 65.82/51.80 65.04/56.94 53.68/39.69 65.53/56.55",
        "62.84/46.22 66.79/52.70 65.43/57.71 55.31/43.33 73.84/64.40",
    ),
    "mkd": (
        "56.86/36.87 55.73/36.83 46.68/36.17 49.34/34.64 65.64/54.68",
        "57.51/37.33 58.10/40.40 52.18/40.99 50.29/35.75 66.42/56.23",
    ),
    "dakd": (
        "60.01/40.15 60.69/42.32 54.33/43.09 51.98/36.73 60.76/51.50",
        "60.47/41.54 61.01/43.81 56.99/46.00 52.78/37.38 64.73/53.94",
    ),
}
# On each of the splits, in millions: DLC's extra parameters, and the backbone's.
_TABLE_1_SIZES = ((0.15, 0.46), (0.07, 0.46), (0.04, 0.46), (0.45, 11.17), (0.52, 11.17))
# The method, its add-ons, millions of parameters, exemplars, and average/last.
_TABLE_2 = (
    ("icarl", (), 0.46, 7431, "70.74/58.12"),
    ("wa", (), 0.46, 7431, "69.25/59.00"),
    ("bic", (), 0.46, 7431, "70.29/59.20"),
    ("foster", (), 0.46, 7431, "72.18/59.29"),
    ("der", (), 4.60, 2000, "71.24/60.26"),
    ("memo", (), 3.62, 3312, "72.32/61.92"),
    ("tagfex", (), 5.62, 700, "74.00/64.10"),
    ("wa", ("dlc",), 0.54, 7327, "75.02/64.79"),
)
_TABLE_2_MEMORY = 23.5
_GATE_METHODS = ("icarl", "wa", "bic")
_PYCIL_BIC_CAVEAT = (
    "The bias correction is fitted to convergence on cached logits. PyCIL fits it by SGD on "
    "augmented images, which also updates the BatchNorm statistics."
)
_UNDESCRIBED_CAVEAT = "The paper does not describe this baseline, so its form is ours."
_TABLE_1_CAVEATS = {
    "bic": _PYCIL_BIC_CAVEAT,
    "mkd": _UNDESCRIBED_CAVEAT,
    "dakd": _UNDESCRIBED_CAVEAT,
}
_SINGLE_RUN_NOTE = "The published values are single runs."
_PHASE_2_NOTE = (
    "The paper has no code, and does not specify DLC's second phase. Ours has the method's later "
    "schedule and a newly initialized wide head, and repeats WA's or BiC's correction."
)
_BASELINE_NOTE = (
    "A published baseline is the better of a normal and a doubled schedule; ours has the normal "
    "one. dlc-baselines runs both."
)
_STEM_NOTE = "The paper names neither its 100 classes nor its stem; we use PyCIL's 3x3 stem."
_SIZE_NOTE = (
    "Parameters are counted without classifier heads. The paper's count of DLC's extra parameters "
    "appears to include the auxiliary head, which only training uses."
)
_SELECTION_NOTE = "The better schedule is the one with the higher average accuracy on test images."
_AUTOAUGMENT_NOTE = (
    "The paper does not say which rows use AutoAugment. We apply it to FOSTER and TagFex, as "
    "their authors do."
)
_TABLE_2_BIC_NOTE = "The bias correction uses plain cross-entropy, not PyCIL's double softmax."


def _make_paired_figures(alone: str = "", with_dlc: str = "") -> list[Figure]:
    return make_score_figures("without DLC,", "base", alone) + make_score_figures(
        "with DLC,", None, with_dlc
    )


def _make_baseline_row(split: Split, method: str) -> Row:
    """Return the row of `method` alone under the protocol of Table 1, without figures."""
    settings: dict[str, Any] = {"bic.double_softmax": True} if method == "bic" else {}
    notes = [_SINGLE_RUN_NOTE]
    if split.data == "imagenet100":  # PyCIL's stem for a first task of 50 classes
        settings["backbone"] = "resnet18-64px"
        notes.append(_STEM_NOTE)
    caveat = _TABLE_1_CAVEATS.get(method, "")
    return Row(split, method, [], [], paper_settings=settings, caveat=caveat, notes=notes)


def _make_table_1_rows() -> Iterator[Row]:
    for split_index, split in enumerate(_SPLITS):
        extra_size, backbone_size = _TABLE_1_SIZES[split_index]
        for method, lines in _TABLE_1.items():
            figures = _make_paired_figures(*(line.split()[split_index] for line in lines))
            settings = {}
            if split == CIFAR_B10:  # the control shows how much of the gain is the adapters' own
                figures += make_score_figures("without adapters,", "control")
                settings["dlc.control"] = True
            figures += [
                Figure("extra parameters (millions)", None, "extra_parameters", extra_size),
                Figure("backbone parameters (millions)", None, "backbone", backbone_size),
            ]
            row = _make_baseline_row(split, method)
            notes = [*row.notes, _PHASE_2_NOTE, _BASELINE_NOTE, _SIZE_NOTE]
            yield replace(row, addons=["dlc"], figures=figures, settings=settings, notes=notes)


def _make_schedule_rows() -> Iterator[Row]:
    for split_index, split in enumerate(_SPLITS):
        for method, (published, _) in _TABLE_1.items():
            normal = replace(_make_baseline_row(split, method), figures=make_score_figures())
            doubled = replace(normal, variant="doubled", doubled=True)
            figures = make_score_figures("better schedule,", None, published.split()[split_index])
            figures = [figure._replace(best_of=[normal.name, doubled.name]) for figure in figures]
            yield normal
            yield replace(
                doubled, figures=[*normal.figures, *figures], notes=[*normal.notes, _SELECTION_NOTE]
            )


def _make_table_2_rows() -> Iterator[Row]:
    for method, addons, size, exemplar_count, published in _TABLE_2:
        figures = [
            *make_score_figures(published=published),
            Figure("parameters (millions)", None, "parameters", size),
            Figure("parameters and exemplars (MiB)", None, "memory", _TABLE_2_MEMORY),
        ]
        notes = [_SINGLE_RUN_NOTE, _AUTOAUGMENT_NOTE, _SIZE_NOTE]
        if addons:
            notes.append(_PHASE_2_NOTE)
        if method == "bic":
            notes.append(_TABLE_2_BIC_NOTE)
        yield Row(
            CIFAR_B10,
            method,
            addons,
            figures,
            settings={"memory": exemplar_count},
            paper_settings={"augment.auto": True} if method == "foster" else {},
            notes=notes,
        )


def _make_gate_rows(split: Split, method: str) -> Iterator[Row]:
    yield Row(split, method, ["dlc"], _make_paired_figures())
    yield Row(split, method, ["dlc"], _make_paired_figures(), "no-gate", {"dlc.gate": False})


def _make_enhancement_rows(method: str) -> Iterator[Row]:
    row = Row(CIFAR_B10, method, ["dlc"], _make_paired_figures())
    yield row
    yield replace(row, variant="autoaugment", settings={"augment.auto": True})
    yield replace(row, addons=["dlc", "inter-intra"], paper_settings={"backbone": "resnet18"})


def _make_cost_rows(split: Split) -> Iterator[Row]:
    yield Row(split, "icarl", [], make_score_figures())
    yield from _make_gate_rows(split, "icarl")
    yield Row(split, "der", [], make_score_figures())
    yield Row(split, "memo", [], make_score_figures())


DLC_STUDIES = {
    "dlc-table1": Study("DLC on six methods and five splits", [*_make_table_1_rows()]),
    "dlc-baselines": Study(
        "The baselines of Table 1, under the normal and the doubled schedule",
        [*_make_schedule_rows()],
    ),
    "dlc-table2": Study("DLC against expanding methods, in 23.5 MiB each", [*_make_table_2_rows()]),
    "dlc-gate": Study(
        "DLC with and without its gate, the gate's weights, and confusion matrices",
        [row for method in _GATE_METHODS for row in _make_gate_rows(CIFAR_B10, method)],
        analyse=True,
    ),
    "dlc-enhancements": Study(
        "DLC on top of AutoAugment and of the inter/intra loss",
        [row for method in ("replay", *_GATE_METHODS) for row in _make_enhancement_rows(method)],
    ),
    "dlc-cost": Study(
        "Parameters, multiply-adds and latency as tasks grow",
        [row for data in ("cifar100", "imagenet100") for row in _make_cost_rows(Split(data, 5, 5))],
        analyse=True,
    ),
}
