"""Fitting closed-form heads to a task's features."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from everlearn.core import Context, Estimator
from everlearn.errors import UserError
from everlearn.inference.batched import extract_exit_features


def update_estimator(context: Context) -> None:
    """Add the task's images to `state.estimator`, and load its solution into every exit's head."""
    state = context.state
    if state.estimator is None:
        raise UserError(
            "The stage solve_heads needs an estimator, and state.estimator is None. "
            'Assign it in a "prepare" edit of the first task.'
        )
    estimator = state.estimator.to(context.device.torch_device)
    state.estimator = estimator.update(context.task.data, _iterate_features(estimator, context))
    state.estimator.load_heads(state.main.get_heads())


def _iterate_features(estimator: Estimator, context: Context) -> Iterator[list[Tensor]]:
    extract_features = partial(extract_exit_features, context.state.main, device=context.device)
    pixels = context.task.data.pixels
    completed_count = 0
    for batch in pixels.split(estimator.batch_size):
        yield estimator.extract_batch(batch, extract_features)
        completed_count += len(batch)
        context.report_progress(completed_count, len(pixels))
