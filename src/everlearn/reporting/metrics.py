"""The metrics of a class-incremental run, in percent.

In an accuracy matrix, `matrix[t][j]` is the accuracy on the classes of task j after task t.
"""

from collections.abc import Sequence
from statistics import fmean

from everlearn.storage import Json

COLLAPSE_THRESHOLD = 5


def summarize_accuracies(accuracy: Sequence[float]) -> dict[str, float]:
    """Return the "average" and the "last" of the accuracies measured after each task."""
    return {"average": fmean(accuracy), "last": accuracy[-1]}


def find_collapsed_tasks(matrix: Sequence[Sequence[float]]) -> list[int]:
    """Return the tasks, numbered from 1, that were below `COLLAPSE_THRESHOLD` when just learned."""
    return [index + 1 for index, row in enumerate(matrix) if row[-1] < COLLAPSE_THRESHOLD]


def compute_forgetting(matrix: Sequence[Sequence[float]]) -> float | None:
    """Return the mean, over all tasks but the last, of peak accuracy minus final accuracy.

    Args:
        matrix: The accuracy matrix. With a single task the result is None.
    """
    drops = []
    for task in range(len(matrix) - 1):
        peak_accuracy = max(row[task] for row in matrix[task:])
        drops.append(peak_accuracy - matrix[-1][task])
    return fmean(drops) if drops else None


def compute_backward_transfer(matrix: Sequence[Sequence[float]]) -> float | None:
    """Return the mean, over all tasks but the last, of final accuracy minus initial accuracy.

    A task's initial accuracy is measured right after it is learned. Forgetting makes the result
    negative.

    Args:
        matrix: The accuracy matrix. With a single task the result is None.
    """
    changes = [matrix[-1][task] - matrix[task][task] for task in range(len(matrix) - 1)]
    return fmean(changes) if changes else None


def count_feature_parameters(run: Json) -> int:
    """Return the parameter count of the model of `run` without its classifier heads."""
    return run["parameters"] - run["head_parameters"]
