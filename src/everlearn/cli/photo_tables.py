"""Printing the results of the photo commands as text."""

from collections.abc import Mapping, Sequence
from itertools import islice

from everlearn.cli.display import format_number, print_result, print_table
from everlearn.photos.results import (
    AccuracyChange,
    AccuracyEstimate,
    EvaluationResult,
    LearnResult,
    PhotoPrediction,
    RegressionResult,
    SuspectPhoto,
)
from everlearn.text import format_count

_MAX_CLASS_ROWS = 15
_MAX_TAKERS = 3


def print_regression(regression: RegressionResult) -> None:
    """Print the known classes' accuracy before and after an update: the worst changes first."""
    if not regression["measure"]:
        return
    print_result(f"Accuracy of the known classes on {regression['measure']}:")
    measured = {name: change for name, change in regression["classes"].items() if change["images"]}
    differences = {name: _compute_difference(change) or 0 for name, change in measured.items()}
    changed = sorted(filter(differences.get, differences), key=differences.__getitem__)
    rows = [
        [*_format_change(name, measured[name]), _format_takers(measured[name]["taken_by"])]
        for name in changed[:_MAX_CLASS_ROWS]
    ]
    rows.append(_format_change("(all)", regression))
    print_table(["class", "photos", "before", "after", "change", "taken by"], rows, range(1, 5))
    summary = f"{len(changed)} of {format_count(len(measured), 'measured class')} changed."
    print_result(summary + _describe_truncation(len(changed)))


def print_estimate(estimate: AccuracyEstimate) -> None:
    """Print the new classes' accuracy, and the worst of those that have errors."""
    print_result(f"Accuracy of the new classes on {estimate['measure']}:")
    measured = {name: score for name, score in estimate["classes"].items() if score["images"]}
    imperfect = [(name, score) for name, score in measured.items() if score["taken_by"]]
    imperfect.sort(key=lambda item: item[1]["accuracy"] or 0)
    rows: list[list[object]] = [
        [name, score["images"], format_number(score["accuracy"]), _format_takers(score["taken_by"])]
        for name, score in imperfect[:_MAX_CLASS_ROWS]
    ]
    rows.append(["(all)", estimate["images"], format_number(estimate["accuracy"])])
    print_table(["class", "photos", "accuracy", "taken by"], rows, numbers=[1, 2])
    summary = f"{len(imperfect)} of {format_count(len(measured), 'measured class')} had errors."
    print_result(summary + _describe_truncation(len(imperfect)))


def _describe_truncation(row_count: int) -> str:
    if row_count <= _MAX_CLASS_ROWS:
        return ""
    return f" These are the worst {_MAX_CLASS_ROWS}; --json lists them all."


def _format_takers(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in islice(counts.items(), _MAX_TAKERS))


def _compute_difference(change: AccuracyChange) -> float | None:
    if change["before"] is None or change["after"] is None:
        return None
    return change["after"] - change["before"]


def _format_change(name: str, change: AccuracyChange) -> list[object]:
    return [
        name,
        change["images"],
        format_number(change["before"]),
        format_number(change["after"]),
        format_number(_compute_difference(change), "+.1f"),
    ]


def print_suspects(suspects: Sequence[SuspectPhoto]) -> None:
    """Print one row for each of `suspects`."""
    rows = [
        [
            suspect["hash"],
            suspect["version"] or "",
            f"{suspect['score']:.1f}",
            suspect["label"],
            suspect["looks_like"],
            suspect["source"] or "",
        ]
        for suspect in suspects
    ]
    print_table(["hash", "version", "score", "label", "looks like", "source"], rows, [1, 2])


def print_retired(names: Sequence[str]) -> None:
    """Print the classes that an update has left without photos, if there are any."""
    if names:
        print_result(f"These classes have no photo left, and are retired: {', '.join(names)}")


def print_update(update: LearnResult) -> None:
    """Print the result of `learn`."""
    if not update["learned"]:
        print_result(f"Nothing is new, so the model stays at version {update['version']}.")
        return
    if update["gate"]:
        print_regression(update["gate"])
    if update["estimate"]:
        print_estimate(update["estimate"])
    if update["suspects"]:
        print_result("These photos look like another class. everlearn audit lists more.")
        print_suspects(update["suspects"])
    print_retired(update["retired"])
    if update["check"]:
        print_result("Accuracy on the --check photos:")
        print_evaluation(update["check"])
    if update["version"] == 1 and update["fit"] != "crop":
        print_result(
            f"The model does not crop photos to a square: its setting fit is {update['fit']}."
        )
    photo_count = format_count(sum(update["learned"].values()), "photo")
    if update["relabelled"]:
        photo_count += f" ({update['relabelled']} relabelled)"
    print_result(
        f"Version {update['version']} learned {photo_count} and "
        f"{format_count(len(update['new']), 'new class')}. "
        f"The model takes {update['bytes'] / 1e6:.1f} MB, and "
        f"predicts about {update['photos_per_second']:.0f} photos a second."
    )


def print_predictions(predictions: Sequence[PhotoPrediction]) -> None:
    """Print one row for each of `predictions`."""
    rows = []
    for prediction in predictions:
        alternatives = [
            f"{entry['label']} {entry['confidence']:.2f}" for entry in prediction["top"][1:]
        ]
        rows.append(
            [
                prediction["path"],
                prediction["label"],
                f"{prediction['confidence']:.2f}",
                "unknown" if prediction["unknown"] else "",
                ", ".join(alternatives),
            ]
        )
    print_table(["path", "label", "confidence", "flag", "runners-up"], rows, numbers=[2])


def print_evaluation(result: EvaluationResult) -> None:
    """Print the result of `evaluate`."""
    rows = [
        [name, score["images"], format_number(score["accuracy"])]
        for name, score in result["classes"].items()
    ]
    print_table(["class", "photos", "accuracy"], rows)
    print_result(
        f"Accuracy {result['accuracy']:.2f}% on {format_count(result['images'], 'photo')} "
        f"for version {result['version']}, "
        f"with mean confidence {100 * result['confidence']:.1f}% "
        f"and {result['unknown']} flagged unknown. "
        f"{result['photos_per_second']:.0f} photos a second, at compute {result['compute']:.2f}."
    )
