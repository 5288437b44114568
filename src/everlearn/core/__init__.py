"""The extension API. A method is a list of stages for each task; an add-on rewrites that list."""

from everlearn.core.calibration import Calibration, HeldOutLogits
from everlearn.core.components import AddOn, Component, Method
from everlearn.core.estimator import Estimator, FeatureExtractor
from everlearn.core.label_map import LabelMap
from everlearn.core.loss_terms import Batch, LossFunction, LossTerm, WeightedLosses
from everlearn.core.seen_images import SeenImages
from everlearn.core.stages import (
    Context,
    DataFeed,
    Edit,
    Role,
    Stage,
    Train,
    get_images_with_memory,
    get_memory_costs,
    get_task_images,
)
from everlearn.core.state import ServingState, State, Task, View
from everlearn.core.statistics import FeatureStatistics
from everlearn.core.tensor_reader import TensorReader

__all__ = [
    "AddOn",
    "Batch",
    "Calibration",
    "Component",
    "Context",
    "DataFeed",
    "Edit",
    "Estimator",
    "FeatureExtractor",
    "FeatureStatistics",
    "HeldOutLogits",
    "LabelMap",
    "LossFunction",
    "LossTerm",
    "Method",
    "Role",
    "SeenImages",
    "ServingState",
    "Stage",
    "State",
    "Task",
    "TensorReader",
    "Train",
    "View",
    "WeightedLosses",
    "get_images_with_memory",
    "get_memory_costs",
    "get_task_images",
]
