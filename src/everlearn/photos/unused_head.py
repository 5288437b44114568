"""The warning that `learn` has used a checkpoint's backbone, but not its head."""

import warnings

from torch import nn

from everlearn.learner.learner import Learner
from everlearn.nn.backbones.factory import find_local_weights
from everlearn.nn.backbones.weights import find_classifier_layers, read_state_dict


def warn_of_unused_head(learner: Learner) -> None:
    """Warn if the local weights that `learner` has just started from include a classifier."""
    settings = learner.plan.settings
    path = find_local_weights(settings.backbone, settings.weights)
    if path is None:
        return
    backbone = learner.state.main.backbone
    module = backbone.whole
    if module is None:  # a plugin's weights are those of its one module, or of its sequence
        module = (
            backbone.blocks[0] if len(backbone.blocks) == 1 else nn.Sequential(*backbone.blocks)
        )
    layers = find_classifier_layers(module.state_dict(), read_state_dict(path))
    if not layers:
        return
    description = "a classifier head"
    if len(layers) == 1:
        (tensors,) = layers.values()
        description += f" of {len(next(iter(tensors.values())))} classes"
    warnings.warn(
        f"{path} has {description}, which learn does not use: the model knows only the classes "
        "of its photos. To keep the head's classes, start a new model with everlearn import.",
        stacklevel=3,
    )
