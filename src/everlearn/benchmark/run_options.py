"""The options of `run`, named as in a config file. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, TypeAdapter, ValidationError

from everlearn.config.recipes import get_default_method
from everlearn.errors import UserError


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be an integer")
    return value


def _wrap_in_list(value: Any) -> Any:
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return list(value)
    return [value]


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip("[]()").replace(",", " ").split()
    return value


def _check_class_order(value: Any) -> Any:
    if isinstance(value, str | Path):
        return value
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    return _wrap_in_list(value)


Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
Integers = Annotated[list[Integer], BeforeValidator(_wrap_in_list)]
Names = Annotated[list[str], BeforeValidator(_wrap_in_list)]


@dataclass(frozen=True)
class RunOptions:
    """Type-checked options with their defaults. `everlearn.run` documents them."""

    data: Any = None
    out: Path | None = None
    method: Names = field(default_factory=list)  # `validate_options` supplies the recipe's
    add: Names = field(default_factory=list)
    recipe: str | None = None
    seed: Integers = field(default_factory=lambda: [0])
    order_seed: Integers | None = None
    class_order: Annotated[Any, BeforeValidator(_check_class_order)] = None
    base: Integer | None = None
    inc: Integer | None = None
    task_sizes: Annotated[list[Integer], BeforeValidator(_split_commas)] | None = None
    tasks: Integer | None = None
    validate: bool = False
    class_list: Path | None = None
    classes: str | None = None
    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    budget: str | None = None
    feature_cache: Path | None = None
    feature_cache_size: str | Integer | None = None
    analyse: bool = False
    tensorboard: bool = False
    wandb: bool = False
    overwrite: bool = False
    device: str = "auto"
    precision: str = "auto"
    jobs: Annotated[PositiveInt, BeforeValidator(_refuse_boolean)] | None = None
    slurm: dict[str, Any] | None = None


OPTION_NAMES = tuple(option.name for option in fields(RunOptions))


def validate_options(values: Mapping[str, Any]) -> RunOptions:
    """Return `values` as `RunOptions`. None selects an option's default.

    Raises:
        UserError: A value has the wrong type.
    """
    given = {name: value for name, value in values.items() if value is not None}
    given.setdefault("method", get_default_method(given.get("recipe")))
    try:
        return TypeAdapter(RunOptions).validate_python(given)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        name = str(error["loc"][0])
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        message = f"The option {name} cannot be {given[name]!r}: {reason}."
        if isinstance(error["input"], list):
            message += " To try several values, put it under [sweep]."
        raise UserError(message) from None
