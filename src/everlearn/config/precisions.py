"""The names that the option `precision` accepts."""

from everlearn.errors import make_unknown_name_error

_PRECISION_NAMES = ("auto", "float32", "bfloat16")


def check_precision(name: str) -> None:
    """Raise UserError unless `name` is "auto" or a supported dtype."""
    if name not in _PRECISION_NAMES:
        raise make_unknown_name_error("precision", name, _PRECISION_NAMES)
