"""Teach an image classifier new classes without forgetting the old ones."""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everlearn.benchmark.experiment import run
    from everlearn.benchmark.reproduction import reproduce
    from everlearn.callbacks import Progress
    from everlearn.data.datasets.sources import Dataset, load_data
    from everlearn.data.images import Images
    from everlearn.errors import ModelFormatError, ModelQualityWarning, UpdateRefused, UserError
    from everlearn.learner.learner import Learner
    from everlearn.learner.plan import Plan
    from everlearn.nn.backbones.user_module import ModuleBackbone
    from everlearn.photos.class_changes import merge_classes, rename_class, retire_classes
    from everlearn.photos.model import PhotoModel
    from everlearn.registry import register
    from everlearn.reporting.page import report
    from everlearn.runtime.allocator import configure_allocator
    from everlearn.storage.history import info, prune, rollback

__all__ = [
    "Dataset",
    "Images",
    "Learner",
    "ModelFormatError",
    "ModelQualityWarning",
    "ModuleBackbone",
    "PhotoModel",
    "Plan",
    "Progress",
    "UpdateRefused",
    "UserError",
    "configure_allocator",
    "info",
    "load_data",
    "merge_classes",
    "prune",
    "register",
    "rename_class",
    "report",
    "reproduce",
    "retire_classes",
    "rollback",
    "run",
]

# Imported on first use, so that `everlearn --help` does not wait for torch.
_MODULE_BY_NAME = {
    "Dataset": "data.datasets.sources",
    "Images": "data.images",
    "Learner": "learner.learner",
    "ModelFormatError": "errors",
    "ModelQualityWarning": "errors",
    "ModuleBackbone": "nn.backbones.user_module",
    "PhotoModel": "photos.model",
    "Plan": "learner.plan",
    "Progress": "callbacks",
    "UpdateRefused": "errors",
    "UserError": "errors",
    "configure_allocator": "runtime.allocator",
    "info": "storage.history",
    "load_data": "data.datasets.sources",
    "merge_classes": "photos.class_changes",
    "prune": "storage.history",
    "register": "registry",
    "rename_class": "photos.class_changes",
    "report": "reporting.page",
    "reproduce": "benchmark.reproduction",
    "retire_classes": "photos.class_changes",
    "rollback": "storage.history",
    "run": "benchmark.experiment",
}

if not find_spec("everlearn_runtime"):
    raise ImportError(
        "The package everlearn_runtime is missing. everlearn includes it, but uninstalling "
        "everlearn-runtime deletes it. Install everlearn again, with --force-reinstall --no-deps."
    )


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version(__name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
