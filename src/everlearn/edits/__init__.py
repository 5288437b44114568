"""Reusable stages for methods, and the functions that custom edits need."""

from everlearn.edits.blocks import find_stage_ends
from everlearn.edits.drift import add_drift_correction
from everlearn.edits.exemplars import get_balanced_images, herd, update_memory
from everlearn.edits.heads import (
    align_weights,
    grow_heads,
    imprint_weights,
    restore_old_class_weights,
    solve_heads,
)
from everlearn.edits.training import (
    create_balanced_finetuning_stage,
    create_growth_stages,
    create_training_stage,
    grow_and_fit,
    make_shared_schedule,
    snapshot_teacher,
)
from everlearn.edits.transformer import VIT_DEFAULTS, get_plain_vit
from everlearn.inference.batched import (
    compute_exit_logits,
    extract_exit_features,
    extract_features,
)

__all__ = [
    "VIT_DEFAULTS",
    "add_drift_correction",
    "align_weights",
    "compute_exit_logits",
    "create_balanced_finetuning_stage",
    "create_growth_stages",
    "create_training_stage",
    "extract_exit_features",
    "extract_features",
    "find_stage_ends",
    "get_balanced_images",
    "get_plain_vit",
    "grow_and_fit",
    "grow_heads",
    "herd",
    "imprint_weights",
    "make_shared_schedule",
    "restore_old_class_weights",
    "snapshot_teacher",
    "solve_heads",
    "update_memory",
]
