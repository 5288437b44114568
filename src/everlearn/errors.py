"""Errors that the user can fix, and warnings about results."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from everlearn_runtime.errors import UserError as UserError


class ModelFormatError(UserError):
    """A stored file is missing, is corrupt, or does not match the schema of its format."""


class ModelQualityWarning(UserWarning):
    """A result is usable but unreliable: a class collapsed, or the model is not calibrated."""


class DivergenceError(UserError):
    """Training gave a loss that is not finite."""


class UpdateRefused(UserError):
    """The regression gate's refusal. `change` has the accuracies, overall and by class."""

    def __init__(self, message: str, change: dict[str, Any]) -> None:
        super().__init__(message)
        self.change = change


def make_unknown_name_error(
    kind: str, name: str, known: Collection[str], unlisted: Collection[str] = ()
) -> UserError:
    """An error that suggests the nearest valid name, or else lists the `known` ones."""
    close_matches = [choice for choice in known if choice.endswith(f".{name}")]
    close_matches = close_matches or get_close_matches(name.lower(), [*known, *unlisted], n=1)
    remedy = (
        f"Did you mean {' or '.join(close_matches)}?"
        if close_matches
        else f"Choose from {', '.join(known)}."
    )
    return UserError(f"Unknown {kind} {name!r}. {remedy}")
