"""Reading a weights file without running code, and loading it strictly into a module."""

import argparse
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from everlearn.errors import UserError

StateDict = dict[str, Tensor]

# The keys under which training scripts store a state dict, in order of preference.
_CONTAINER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_WRAPPER_NAMES = {"module", "_orig_mod"}  # added by DistributedDataParallel and torch.compile
_CLASSIFIER_NAMES = {"fc", "head", "classifier"}
_UPDATE_COUNTER = "n_averaged"  # of torch's AveragedModel
# Plain data that checkpoints hold beside their tensors: arguments, paths and NumPy values.
_DATA_GLOBALS: list[Any] = [
    argparse.Namespace,
    (PurePosixPath, "pathlib.PosixPath"),
    (PurePosixPath, "pathlib._local.PosixPath"),  # as Python 3.13 pickles it
    (PureWindowsPath, "pathlib.WindowsPath"),
    (PureWindowsPath, "pathlib._local.WindowsPath"),
    np.float64().__reduce__()[0],
    np.empty(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
    np.dtypes.Int64DType,
    np.dtypes.StrDType,
    np.dtypes.UInt32DType,
]


class WeightsMismatchError(UserError):
    """The tensors of the file `path` are not those of the backbone `name`."""

    def __init__(self, path: Path, name: str, reason: str) -> None:
        super().__init__(
            f"{path} does not hold weights for {name} ({reason}). "
            "Give the --backbone that they were saved from."
        )


def read_state_dict(path: Path) -> StateDict:
    """Return the tensors of the safetensors file or PyTorch checkpoint at `path`."""
    return extract_state_dict(read_checkpoint(path))


def read_checkpoint(path: Path) -> Mapping[Any, Any]:
    """Return the top-level entries of the file `path`; none if it does not hold a mapping."""
    try:
        checkpoint = _load_file(path)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} does not hold weights that load without running code: it has pickled "
            "objects, or is not a checkpoint. Save only the tensors, with "
            "torch.save(model.state_dict(), FILE)."
        ) from None
    except Exception as error:  # a corrupt file raises many types
        raise UserError(
            f"{path} does not hold weights that can be read ({summarize_error(error)}). "
            "Give an intact safetensors file or PyTorch checkpoint."
        ) from None
    return checkpoint if isinstance(checkpoint, Mapping) else {}


def extract_state_dict(checkpoint: Mapping[Any, Any]) -> StateDict:
    """Return the network's tensors in `checkpoint`, a result of `read_checkpoint`."""
    for key in _CONTAINER_KEYS:
        if isinstance(checkpoint.get(key), Mapping):
            return _select_tensors(checkpoint[key])
    state_dict = _select_tensors(checkpoint)
    for key, value in checkpoint.items():
        if isinstance(value, Mapping):  # any other container key becomes a prefix
            state_dict |= _select_tensors(value, f"{key}.")
    return state_dict


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or else the name of its type."""
    return str(error).partition("\n")[0] or type(error).__name__


def _load_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    # The context manager unregisters its arguments, so it must not get the host program's.
    registered = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([x for x in _DATA_GLOBALS if x not in registered]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _select_tensors(entries: Mapping[Any, Any], prefix: str = "") -> StateDict:
    return {f"{prefix}{key}": value for key, value in entries.items() if isinstance(value, Tensor)}


def load_state_dict(
    module: nn.Module, state_dict: StateDict, classifiers: Collection[str] = ()
) -> str | None:
    """Load every tensor of `module`, or else return the reason and leave `module` unchanged.

    Args:
        module: A backbone without its classifier.
        state_dict: Its tensors, under any common prefix and any wrappers' names.
        classifiers: Paths of classifier layers, whose tensors `state_dict` may also hold.
    """
    expected = module.state_dict()
    reason = find_mismatch(expected, state_dict, classifiers)
    if reason is None:
        state_dict = _remove_wrapper_names(state_dict, expected)
        (prefix,) = _find_prefixes(state_dict, expected)
        module.load_state_dict(
            {key: state_dict.get(prefix + key, tensor) for key, tensor in expected.items()}
        )
    return reason


def find_mismatch(
    expected: StateDict, state_dict: StateDict, classifiers: Collection[str] = ()
) -> str | None:
    """Return why `load_state_dict` would fail for a module whose state dict is `expected`."""
    required = _list_required_keys(expected)
    if not required:
        return "the backbone has no parameters"
    state_dict = _remove_wrapper_names(state_dict, expected)
    prefixes = _find_prefixes(state_dict, expected)
    if len(prefixes) > 1:
        return f"it holds several networks, under the prefixes {', '.join(prefixes)}"
    tensors = {
        key.removeprefix(prefixes[0]): tensor
        for key, tensor in state_dict.items()
        if key.startswith(prefixes[0])
    }
    for key in required:
        if key not in tensors:
            return f"{key} is missing"
    ignored = {_UPDATE_COUNTER, *_CLASSIFIER_NAMES}
    ignored.update(path.partition(".")[0] for path in classifiers)
    for key, tensor in tensors.items():
        if key not in expected:
            if key.partition(".")[0] not in ignored:
                return f"{key} is unexpected"
        elif tensor.shape != expected[key].shape:
            return f"{key} has the shape {[*tensor.shape]}, not {[*expected[key].shape]}"
        elif tensor.isnan().any():
            return f"{key} contains NaN"
    return None


def has_native_keys(expected: StateDict, state_dict: StateDict) -> bool:
    """Whether `state_dict` has all the keys of `expected`, without timm's renaming."""
    match_counts = _count_matches(_remove_wrapper_names(state_dict, expected), expected)
    return max(match_counts.values()) == len(_list_required_keys(expected))


def find_classifier_layers(expected: StateDict, state_dict: StateDict) -> dict[str, StateDict]:
    """Return the tensors of each layer that `state_dict` holds in addition to a backbone.

    A layer has a weight matrix or a bias, which a loss's class weights lack. Other copies of the
    network, such as a teacher, are left out.

    Args:
        expected: The state dict of the backbone, without its classifier.
        state_dict: As for `load_state_dict`.
    """
    state_dict = _remove_wrapper_names(state_dict, expected)
    prefix = _find_prefixes(state_dict, expected)[0]
    match_counts = _count_matches(state_dict, expected)
    copy_prefixes = tuple(
        other
        for other, count in match_counts.items()
        if count == match_counts[prefix] and other != prefix
    )
    layers: dict[str, StateDict] = {}
    for key, tensor in state_dict.items():
        if key.removeprefix(prefix) not in expected and not key.startswith(copy_prefixes):
            path, _, name = key.rpartition(".")
            layers.setdefault(path, {})[name] = tensor
    return {
        path: tensors
        for path, tensors in layers.items()
        if "bias" in tensors or ("weight" in tensors and tensors["weight"].ndim > 1)
    }


def _list_required_keys(expected: StateDict) -> list[str]:
    return [key for key in expected if not key.endswith("num_batches_tracked")]


def _remove_wrapper_names(state_dict: StateDict, expected: Collection[str]) -> StateDict:
    wrappers = _WRAPPER_NAMES - {name for key in expected for name in key.split(".")}
    return {
        ".".join(name for name in key.split(".") if name not in wrappers): tensor
        for key, tensor in state_dict.items()
    }


def _count_matches(state_dict: StateDict, expected: StateDict) -> dict[str, int]:
    """Return the number of `expected` keys that `state_dict` has under each possible prefix."""
    required = _list_required_keys(expected)
    match_counts = {"": sum(key in state_dict for key in required)}
    for key in state_dict:
        if key.endswith(f".{required[0]}"):
            prefix = key.removesuffix(required[0])
            match_counts[prefix] = sum(prefix + name in state_dict for name in required)
    return match_counts


def _find_prefixes(state_dict: StateDict, expected: StateDict) -> list[str]:
    """Return the prefixes under which `state_dict` has the most of the `expected` keys."""
    match_counts = _count_matches(state_dict, expected)
    best_count = max(match_counts.values())
    for prefix in ("", "model."):  # Lightning's `model.` precedes a teacher or an average
        if match_counts.get(prefix) == best_count:
            return [prefix]
    return [prefix for prefix, count in match_counts.items() if count == best_count]
