"""A torchvision classification network as a backbone of one block, with local weights."""

from pathlib import Path

from torch import nn

from everlearn.errors import UserError, make_unknown_name_error
from everlearn.nn.backbones.base import Backbone, Spec
from everlearn.nn.backbones.local_files import find_weights_file
from everlearn.nn.backbones.weights import WeightsMismatchError, load_state_dict, read_state_dict

TORCHVISION_SCHEME = "torchvision:"
# The first two normalize their input by a flag that no state dict stores. SqueezeNet classifies
# before it pools.
_UNSUPPORTED_NAMES = {"googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1"}


def list_torchvision_names() -> list[str]:
    """Return the names of the supported networks."""
    from torchvision import models  # importing torchvision takes seconds

    return sorted(set(models.list_models(models)) - _UNSUPPORTED_NAMES)


def create_torchvision_model(name: str) -> tuple[nn.Module, str]:
    """Return the network `name` with random weights, and the path of its removed classifier."""
    from torchvision import models

    if name not in list_torchvision_names():
        raise make_unknown_name_error("torchvision network", name, list_torchvision_names())
    model = models.get_model(name, weights=None)
    *_, classifier = (path for path, layer in model.named_modules() if type(layer) is nn.Linear)
    model.set_submodule(classifier, nn.Identity())
    return model, classifier


def build_torchvision_backbone(spec: Spec) -> Backbone:
    """Return the backbone of `spec`, whose weights are yet to be loaded."""
    model, _ = create_torchvision_model(spec["torchvision"])
    return Backbone(spec, [model], model)


def load_torchvision_backbone(name: str, weights: str | None) -> Backbone:
    """Return a backbone with the preprocessing of torchvision's first ImageNet weights for it.

    Args:
        name: The name of a network in `torchvision.models`.
        weights: The file with its state dict. It is required.
    """
    from torchvision import models

    if not weights:
        raise UserError(
            f"The backbone {TORCHVISION_SCHEME}{name} downloads no weights. Give --weights FILE."
        )
    model, classifier = create_torchvision_model(name)
    path = find_weights_file(Path(weights).expanduser())
    reason = load_state_dict(model, read_state_dict(path), [classifier])
    if reason:
        raise WeightsMismatchError(path, TORCHVISION_SCHEME + name, reason)
    transform = next(iter(models.get_model_weights(name))).transforms()
    side = transform.crop_size[0]
    spec = {
        "torchvision": name,
        "size": [side, side],
        "crop": min(side / transform.resize_size[0], 1),
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    return Backbone(spec, [model], model)
