"""Run a model that everlearn exported, without torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everlearn_runtime.classifier import Classifier, create_server
    from everlearn_runtime.errors import UserError
    from everlearn_runtime.serving.options import ServerOptions

__all__ = ["Classifier", "ServerOptions", "UserError", "create_server"]
__version__ = "0.1.0"

# Imported on first use, so that `everlearn --help` does not wait for numpy and onnxruntime.
_MODULE_BY_NAME = {
    "Classifier": "classifier",
    "ServerOptions": "serving.options",
    "UserError": "errors",
    "create_server": "classifier",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
