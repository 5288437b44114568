"""Wrappers for any backbone, and the network classes that methods build on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everlearn.nn.adapters import AdaptedBlock, BottleneckAdapter
    from everlearn.nn.cosine_heads import CosineHead, MultiProxyHead
    from everlearn.nn.dlc import DLCModel
    from everlearn.nn.early_exit import EarlyExitModel
    from everlearn.nn.heads import ExitOutput, Head
    from everlearn.nn.network import BackboneNetwork, Network
    from everlearn.nn.network_config import BackboneNetworkConfig

__all__ = [
    "AdaptedBlock",
    "BackboneNetwork",
    "BackboneNetworkConfig",
    "BottleneckAdapter",
    "CosineHead",
    "DLCModel",
    "EarlyExitModel",
    "ExitOutput",
    "Head",
    "MultiProxyHead",
    "Network",
]

# Imported on first use, so that importing one submodule does not import the others.
_SUBMODULES = {
    "AdaptedBlock": "adapters",
    "BackboneNetwork": "network",
    "BackboneNetworkConfig": "network_config",
    "BottleneckAdapter": "adapters",
    "CosineHead": "cosine_heads",
    "DLCModel": "dlc",
    "EarlyExitModel": "early_exit",
    "ExitOutput": "heads",
    "Head": "heads",
    "MultiProxyHead": "cosine_heads",
    "Network": "network",
}


def __getattr__(name: str) -> Any:
    if name not in _SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUBMODULES[name]}"), name)
