"""Printing the results of `calibrate` and `export` as text."""

from everlearn.cli.display import print_result
from everlearn.photos.results import CalibrationResult, ExportResult
from everlearn.text import format_count


def print_calibration(result: CalibrationResult) -> None:
    """Print the result of `calibrate`."""
    print_result(
        f"Version {result['version']} chooses exit thresholds from "
        f"{format_count(result['images'], 'photo')}."
    )
    if result["training_photos"]:
        print_result(f"Left out {format_count(result['training_photos'], 'training photo')}.")


def print_export(result: ExportResult) -> None:
    """Print the result of `export`."""
    print_result(
        f"Wrote version {result['version']} to {result['file']}, "
        f"{result['bytes'] / 1e6:.1f} MB. It agrees with torch on "
        f"{result['agreement']:.1f}% of {result['images']} {result['measure']}."
    )
    speedup = result["photos_per_second"] / result["torch_photos_per_second"]
    print_result(
        f"It classifies {result['photos_per_second']:,.1f} photos per second here, "
        f"{speedup:.2f} times as many as torch."
    )
    if result["threshold"] is not None:
        print_result(
            f"At its exit threshold of {result['threshold']:.4f}, it used "
            f"{result['compute']:.2f} of the plain network's multiply-adds."
        )
    if result["int8_calibration"] == "generic images":
        print_result("Its 8-bit ranges are from generic images. Give --calibration PHOTOS.")
    if result["accuracy"] is None:
        print_result("Give --check PHOTOS to measure its accuracy.")
    else:
        print_result(
            f"Accuracy is {result['accuracy']:.2f}%, and in torch {result['torch_accuracy']:.2f}%."
        )
