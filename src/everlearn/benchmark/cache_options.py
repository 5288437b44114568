"""The options `feature_cache` and `feature_cache_size`."""

from collections.abc import Iterable
from pathlib import Path

import torch

from everlearn.benchmark.run_options import RunOptions
from everlearn.config.settings import parse_memory_size
from everlearn.errors import UserError
from everlearn.learner.plan import Plan
from everlearn.storage.feature_cache import FeatureCache

_DEFAULT_SIZE = "4GB"
_MIN_BYTES = 100_000  # an empty database takes a few pages


def can_cache_features(plan: Plan) -> bool:
    """Return whether `plan` runs a pretrained backbone that stays the same over its tasks."""
    method = plan.method
    return plan.settings.pretrained and (method.freezes_backbone or not method.uses_gradients)


def resolve_feature_cache(options: RunOptions) -> FeatureCache | None:
    """Return the cache that `options` select, or None if they disable it. Nothing is written."""
    size = _DEFAULT_SIZE if options.feature_cache_size is None else options.feature_cache_size
    max_bytes = _parse_size(size)
    if not max_bytes:
        if options.feature_cache:
            raise UserError("`feature_cache` has no effect with a size of 0. Leave one out.")
        return None
    directory = options.feature_cache or Path(torch.hub.get_dir(), "everlearn-features")
    directory = directory.expanduser().absolute()
    if directory.is_file():
        raise UserError(f"`feature_cache={directory}` is a file. Give a directory.")
    return FeatureCache(directory, max_bytes)


def refuse_unused_cache(options: RunOptions, plans: Iterable[Plan]) -> None:
    """Raise `UserError` if `options` configure a cache that none of `plans` can use."""
    is_configured = options.feature_cache or options.feature_cache_size
    if is_configured and resolve_feature_cache(options) and not any(map(can_cache_features, plans)):
        raise UserError(
            "The feature cache has no effect: it serves methods on a frozen pretrained backbone, "
            "such as simplecil or frozen. Leave `feature_cache` and `feature_cache_size` out."
        )


def _parse_size(size: str | int) -> int:
    try:
        parsed = parse_memory_size(size)
    except ValueError:
        parsed = -1
    if parsed in (0, "0B"):
        return 0
    if isinstance(parsed, int) or int(parsed.removesuffix("B")) < _MIN_BYTES:
        raise UserError(
            f"`feature_cache_size={size}` is not a size of at least 100kB. Give one such as "
            "4GB, or 0 to disable the cache."
        )
    return int(parsed.removesuffix("B"))
