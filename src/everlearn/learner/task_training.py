"""Training one task, with checkpoints and with checks of the result."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from everlearn.callbacks import Progress
from everlearn.core import State, Task
from everlearn.data.images import Images
from everlearn.errors import DivergenceError, UserError
from everlearn.inference.held_out import fit_calibration
from everlearn.inference.mirror_margins import fit_mirror_margins
from everlearn.learner.plan import Plan
from everlearn.learner.stage_checks import add_checks, check_finite_result, has_custom_code
from everlearn.learner.stored_plan import compare_stored_plans, describe_for_storage
from everlearn.learner.versions import ModelVersion
from everlearn.runtime import distributed
from everlearn.runtime.device import Device
from everlearn.serialization.reload_check import check_trained_reload
from everlearn.storage import Json, ModelStore
from everlearn.training.checkpoint import Checkpoint
from everlearn.training.stages import run_stages

# Maps a task's result to the notes of its version, or raises `UserError` to refuse it.
Review = Callable[[State], Mapping[str, Any]]


def describe_origin(parent: ModelVersion, plan: Plan, images: Images) -> Json:
    """Return the identity of the task that learns `images` under `plan`, starting from `parent`."""
    return {
        "parent": parent.number,
        "plan": describe_for_storage(plan, parent.stored_plan),
        "data": images.compute_digest(),
    }


def find_checkpoint(store: ModelStore | None, origin: Json) -> Checkpoint | None:
    """Return the checkpoint in `store` of the task `origin`, if there is one.

    Raises:
        UserError: `store` has the checkpoint of another, interrupted task.
    """
    if not (store and store.checkpoint_path.exists()):
        return None
    checkpoint = Checkpoint.load(store.checkpoint_path)
    if checkpoint.origin["parent"] != origin["parent"]:  # it was committed just before a crash
        return None
    difference = compare_stored_plans(checkpoint.origin["plan"], origin["plan"])
    if not difference and checkpoint.origin["data"] == origin["data"]:
        return checkpoint
    if checkpoint.finished:  # a review refused it
        return None
    raise UserError(
        f"{store.path} has an unfinished task, and {difference or 'its images differ'}. "
        f"Repeat the earlier call, or delete {store.checkpoint_path} to drop it."
    )


def train_task(
    checkpoint: Checkpoint,
    task: Task,
    plan: Plan,
    store: ModelStore | None,
    device: Device,
    progress: Progress,
    review: Review | None,
) -> Mapping[str, Any]:
    """Run the remaining stages of `task` on `checkpoint`, and calibrate and check the result.

    Args:
        checkpoint: The state and position to continue from. It is updated in place.
        task: The task.
        plan: The source of its stages.
        store: The model directory, if the model is saved. Only the main process writes to it.
        device: Where to train.
        progress: Receives the training events.
        review: Called on the result.

    Returns:
        The notes that `review` returned.
    """
    state = checkpoint.state
    path: Path | None = store.checkpoint_path if store and distributed.is_main_process() else None
    # Built-in components are covered by the conformance tests, and need no reload check.
    checks_reload = store is not None and has_custom_code(plan, state)
    try:
        stages = add_checks(plan.build_stages(task), checks_reload)
        run_stages(stages, task, checkpoint, path, device, progress)
        state.serving.calibration = fit_calibration(state, device)
        state.serving.mirror_margins = fit_mirror_margins(state, task, device)
        check_finite_result(state, task, device)
    except DivergenceError:
        if path:  # resuming would diverge again, and the file would block other settings
            path.unlink(missing_ok=True)
        raise
    if checks_reload:
        check_trained_reload(state)
    try:
        return review(state) if review else {}
    except UserError:
        if path and path.exists():  # so that accepting the result later repeats no long training
            checkpoint.save(path)
        raise
