"""The drift correction: heads solved from class statistics that follow the features' drift."""

import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import Context, Edit, Stage, State, View, get_images_with_memory
from everlearn.inference.batched import compute_exit_logits, extract_exit_features
from everlearn.nn.corrected_network import CorrectedNetwork
from everlearn.nn.discriminant_head import DiscriminantHead

DEFAULT_MAX_FEATURES = 3200
TRAINED_HEADS_VIEW = "trained_heads"
_CORRECTED_NETWORK = "corrected"
_PREVIOUS_NETWORK = "previous"
_STAGE_NAME = "correct drift"
# The factors on the solved logits, the trained logits, and the two offsets by task.
_DEFAULT_FACTORS = (0.5, 0.0, 0.0, 0.0)
_PRIOR_PRECISION = 2.0  # of the factors around their defaults, so that few images change little


def add_drift_correction(
    stages: list[Stage],
    max_features: int | None = None,
    *,
    keeps_trained_view: bool = True,
    only_if_served: bool = False,
) -> list[Stage]:
    """Return `stages` with the drift correction around them, unless they have it already.

    The view of the network "main" then predicts with the correction. Training is not affected.

    Args:
        stages: A task's stages.
        max_features: The limit on the number of features of an exit. By default, 3200.
        keeps_trained_view: Whether the view "trained_heads" predicts without the correction.
        only_if_served: Whether to omit it if the first task serves another network than "main".
    """
    if any(stage.name == _STAGE_NAME for stage in stages):
        return stages
    max_features = max_features or DEFAULT_MAX_FEATURES
    correct = partial(_correct_drift, max_features, keeps_trained_view, only_if_served)
    snapshot = Edit("snapshot features", "prepare", _snapshot_features)
    return [snapshot, *stages, Edit(_STAGE_NAME, "serve", correct)]


def find_corrected_view(state: State) -> str:
    """Return the name of the view to correct: "served", unless that has a network of its own."""
    views = state.serving.views
    return next(name for name in views if views[name].network in ("main", _CORRECTED_NETWORK))


def _snapshot_features(context: Context) -> None:
    """Put the corrected network on a copy of "main", which training will not change."""
    networks = context.state.networks
    if _CORRECTED_NETWORK in networks:
        corrected = networks.pop(_CORRECTED_NETWORK)  # so that it is loaded after its base
        corrected.base = networks[_PREVIOUS_NETWORK] = copy.deepcopy(context.state.main)
        networks[_CORRECTED_NETWORK] = corrected


def _correct_drift(
    max_features: int, keeps_trained_view: bool, only_if_served: bool, context: Context
) -> None:
    state = context.state
    previous = state.networks.get(_CORRECTED_NETWORK)
    is_omitted = only_if_served and not previous and state.serving.views["served"].network != "main"
    if is_omitted or state.main.head.is_closed_form:
        return
    if isinstance(previous, CorrectedNetwork):
        corrected = CorrectedNetwork(state.main, previous.max_features)
        corrected.heads = copy.deepcopy(previous.heads)
        for head in corrected.get_heads():
            head.add_classes(context.task.n_classes - head.class_count)
        context.device.move_module(corrected)
        _update_statistics(corrected, previous, context)
        del state.networks[_PREVIOUS_NETWORK]
    else:
        corrected = context.device.move_module(CorrectedNetwork(state.main, max_features))
        _update_statistics(corrected, None, context)
    _combine_with_trained_heads(corrected, context)

    state.networks[_CORRECTED_NETWORK] = corrected
    state.serving.views[find_corrected_view(state)] = View(_CORRECTED_NETWORK)
    if keeps_trained_view:
        state.serving.views[TRAINED_HEADS_VIEW] = View("main")


def _update_statistics(
    corrected: CorrectedNetwork, previous: CorrectedNetwork | None, context: Context
) -> None:
    """Move the statistics from the features of `previous`, add the task's images, and solve."""
    task = context.task
    images = task.data
    old_features_by_exit = []
    if previous and _has_other_features(corrected, previous):
        images = get_images_with_memory(context.state, task)
        old_features_by_exit = extract_exit_features(previous, images.pixels, context.device)
    features_by_exit = extract_exit_features(corrected, images.pixels, context.device)
    for exit_index, head in enumerate(corrected.get_heads()):
        assert isinstance(head, DiscriminantHead)
        features = features_by_exit[exit_index]
        if old_features_by_exit:
            head.move_statistics(old_features_by_exit[exit_index], features)
        head.add_features(features[-len(task.data) :], task.data.labels)
        head.solve_weights()


def _has_other_features(corrected: CorrectedNetwork, previous: CorrectedNetwork) -> bool:
    """Return whether any tensor outside the heads has changed, as none does if it is locked."""
    old_tensors = previous.base.state_dict()
    return any(
        name not in old_tensors or not tensor.equal(old_tensors[name])
        for name, tensor in corrected.base.state_dict().items()
        if name.startswith(("backbone.", "neck."))
    )


def _combine_with_trained_heads(corrected: CorrectedNetwork, context: Context) -> None:
    """Weight each exit's solved and trained logits, and offset the tasks, on held-out images."""
    state = context.state
    factors = torch.tensor(_DEFAULT_FACTORS).repeat(corrected.exit_count, 1)
    class_tasks = state.main.get_class_tasks()
    ages = class_tasks.max() - class_tasks
    task_offsets = torch.stack([(ages > 0).float(), ages / ages.max().clamp(min=1)])
    is_active = state.label_map.class_indices >= 0
    if len(state.held_out):
        solved = compute_exit_logits(corrected, state.held_out.pixels, context.device)
        trained = compute_exit_logits(state.main, state.held_out.pixels, context.device)
        offsets = task_offsets[:, None, None].expand(-1, *solved.shape)
        terms = torch.stack([solved, trained, *offsets], -1)
        labels = is_active.cumsum(0)[state.held_out.labels] - 1
        factors = torch.stack([fit_factors(x[:, is_active], labels) for x in terms.unbind(1)])
    corrected.base_factors.copy_(factors[:, 1])
    for head, exit_factors in zip(corrected.get_heads(), factors, strict=True):
        head.weight.mul_(float(exit_factors[0]))
        head.bias.mul_(float(exit_factors[0]))
        head.bias.add_((exit_factors[2:] @ task_offsets * is_active).to(head.bias))


@torch.enable_grad()
def fit_factors(terms: Tensor, labels: Tensor) -> Tensor:
    """Return the factors whose sum of `terms` has the least regularized cross-entropy.

    Args:
        terms: (image, class, term).
        labels: Each image's class.
    """
    terms = terms.double()
    defaults = terms.new_tensor(_DEFAULT_FACTORS)
    factors = defaults.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([factors], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        loss = F.cross_entropy(terms @ factors, labels, reduction="sum")
        loss = loss + _PRIOR_PRECISION / 2 * (factors - defaults).square().sum()
        (factors.grad,) = torch.autograd.grad(loss, factors)
        return loss.detach()

    optimizer.step(compute_loss)
    return factors.detach().float()
