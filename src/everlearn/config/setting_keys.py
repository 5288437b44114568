"""Settings as flat dictionaries with dotted keys: the form that users give and models store.

A field's key is its pydantic alias if it has one, so that its Python name is free to change.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from everlearn.config.settings import Options
from everlearn.errors import UserError

NAME_KEYS = ("method", "addons", "recipe")


def list_setting_keys(options_class: type[Options], prefix: str = "") -> list[str]:
    """Return the full key of every setting of `options_class`, each starting with `prefix`."""
    keys = []
    for name, field in options_class.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            keys += list_setting_keys(field.annotation, f"{key}.")
        else:
            keys.append(key)
    return keys


def find_field(options: BaseModel, key: str) -> tuple[BaseModel, FieldInfo]:
    """Return the field of the dotted `key`, and the part of `options` that has it."""
    first_key, _, remaining_key = key.partition(".")
    fields = type(options).model_fields
    name = next(name for name, field in fields.items() if (field.alias or name) == first_key)
    if remaining_key:
        return find_field(getattr(options, name), remaining_key)
    return options, fields[name]


def nest_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each key GROUP.NAME moved into a dictionary GROUP."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *groups, name = key.split(".")
        parent = nested
        for group in groups:
            parent = parent.setdefault(group, {})
        parent[name] = value
    return nested


def parse_settings(
    options_class: type[Options], values: Mapping[str, Any], prefix: str = ""
) -> Any:
    """Return the nested `values` as an `options_class`, or raise `UserError` naming the key."""
    try:
        return options_class.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key = prefix + ".".join(part for part in error["loc"] if isinstance(part, str))
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UserError(f"The setting {key} cannot be {error['input']!r}: {reason}.") from None


def dump_settings(options: Options, prefix: str = "") -> dict[str, Any]:
    """Return the JSON values of `options` by their full keys, each starting with `prefix`."""
    return _flatten_settings(options.model_dump(mode="json", by_alias=True), prefix)


def _flatten_settings(nested: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            values |= _flatten_settings(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values
