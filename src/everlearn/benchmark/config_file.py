"""TOML config files, and their combination with a command's options. No torch import."""

import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import tomli_w

from everlearn import registry
from everlearn.benchmark.run_options import OPTION_NAMES, validate_options
from everlearn.config.settings import Augment, Schedule, Settings
from everlearn.data.listing.directories import resolve_existing_path
from everlearn.data.listing.text_files import read_text_file
from everlearn.errors import UserError, make_unknown_name_error
from everlearn.storage import Json, PathLike

_TABLES = ("set", "sweep", "resolved")
_KEYS_BY_PARAMETER = {"methods": "method", "addons": "add", "seeds": "seed", "settings": "set"}
_COMMAND_LINE_ONLY = {
    "plugin": "everlearn --plugin FILE.py run ...",
    "json": "everlearn run --json ...",
    "config": "everlearn run --config FILE.toml ...",
}
_SHARED_SETTINGS = (
    "epochs",
    *Settings.model_fields,
    *(f"{stage}.{name}" for stage in ("first", "later") for name in Schedule.model_fields),
    *(f"augment.{name}" for name in Augment.model_fields),
)
# In each tuple, the keys of one set exclude those of the other sets.
_ALTERNATIVES = (
    ({"order_seed"}, {"class_order"}),
    ({"base", "inc"}, {"task_sizes"}),
    ({"memory"}, {"memory_per_class"}, {"budget"}),
)


@dataclass(frozen=True)
class RunConfig:
    """What a config file or a command gives. No default is filled in.

    Attributes:
        options: The values of fields of `RunOptions`.
        settings: The values of settings, by dotted key.
        sweep: A list of values for each swept option or setting.
        resolved: The complete plan of an earlier run. It supplies the defaults of the runs that
            have its method, add-ons and recipe.
    """

    options: Json = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    sweep: Json = field(default_factory=dict)
    resolved: Json = field(default_factory=dict)

    def get_keys(self) -> set[str]:
        """Return the options and settings that are given or swept."""
        return {*self.options, *self.settings, *self.sweep}

    def get_component_names(self) -> set[str]:
        """Return the methods and add-ons that are given or swept."""
        names: set[str] = set()
        keys = ("method", "add", "recipe")  # the default method depends on the recipe
        for values in product(*(self.sweep.get(key, [self.options.get(key)]) for key in keys)):
            options = validate_options(dict(zip(keys, values, strict=True)))
            names.update(options.method, options.add)
        return names


def read_config_file(path: PathLike) -> RunConfig:
    """Parse the TOML file `path`. Raises UserError for invalid TOML or an unknown key."""
    text = read_text_file(resolve_existing_path(path), None).text
    try:
        return _parse_document(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Quote every string, and write a Windows path in "
            "single quotes."
        ) from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse_document(document: Mapping[str, Any]) -> RunConfig:
    values = _normalize_keys(document.items())
    tables = {name: values.pop(name, {}) for name in _TABLES}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise UserError(f"{name} must be a table. Write its keys under [{name}].")
    options = {name: _parse_none(values.pop(name)) for name in OPTION_NAMES if name in values}
    validate_options(options)
    if not isinstance(options.get("data", ""), str):
        raise UserError(f"data cannot be {options['data']!r}. Give one name or path, in quotes.")
    if "seed" in tables["set"]:
        raise UserError("seed is an option of the run. Write it before the first table.")
    settings = _normalize_keys([*_flatten_table(values), *_flatten_table(tables["set"])])
    for key, value in settings.items():
        _check_setting_key(key)
        if isinstance(value, list) and key in _SHARED_SETTINGS and not key.endswith("milestones"):
            raise UserError(f"{key} takes one value. To try several, put it under [sweep].")
    return RunConfig(
        options,
        {key: _parse_none(value) for key, value in settings.items()},
        parse_sweep(tables["sweep"]),
        {key: _parse_none(value) for key, value in _flatten_table(tables["resolved"])},
    )


def parse_sweep(table: Mapping[str, Any]) -> Json:
    """Return the non-empty list of values for each option or setting in `table`."""
    sweep = {}
    for key, values in _normalize_keys(_flatten_table(table)).items():
        if key not in OPTION_NAMES:
            _check_setting_key(key)
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        sweep[key] = [_parse_none(value) for value in values] if is_list else []
        if not sweep[key]:
            raise UserError(f"sweep.{key} cannot be {values!r}. Give a list of values.")
    return sweep


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    items = []
    for key, value in table.items():
        if isinstance(value, Mapping):
            items += _flatten_table(value, f"{prefix}{key}.")
        else:
            items.append((prefix + key, value))
    return items


def _normalize_keys(items: Iterable[tuple[str, Any]]) -> Json:
    """Accept a key as the command line or `everlearn.run` spells it, and refuse duplicates."""
    values = {}
    for key, value in items:
        if key.replace("-", "_") in (*OPTION_NAMES, *_SHARED_SETTINGS):
            key = key.replace("-", "_")
        key = _KEYS_BY_PARAMETER.get(key, key)
        if key in values:
            raise UserError(f"{key} is given twice. Give it once.")
        values[key] = value
    return values


def _parse_none(value: Any) -> Any:
    """TOML has no null, so the string "none" stands for None, as it does in --set."""
    if isinstance(value, str) and value.lower() in ("none", "null"):
        return None
    return value


def _check_setting_key(key: str) -> None:
    """Raise UserError for an unknown `key`. `Plan` checks the keys of a method or add-on."""
    prefix, _, name = key.rpartition(".")
    if key in _SHARED_SETTINGS:
        return
    if key in _COMMAND_LINE_ONLY:
        raise UserError(f"{key} can only be given on the command line: {_COMMAND_LINE_ONLY[key]}")
    if prefix and any(registry.find_component(group, prefix) for group in ("methods", "addons")):
        return
    if prefix and name in OPTION_NAMES and prefix in ("first", "later", "augment"):
        raise UserError(f"The option {name} is under [{prefix}]. Write it before the first table.")
    if prefix and prefix not in _SHARED_SETTINGS:
        tables = [*_TABLES, "first", "later", "augment", "slurm"]
        components = [*registry.REGISTRY["methods"], *registry.REGISTRY["addons"]]
        raise make_unknown_name_error("table", key.partition(".")[0], tables, components)
    known_keys = [*OPTION_NAMES, *_SHARED_SETTINGS]
    raise make_unknown_name_error("key", key, list(dict.fromkeys(known_keys)))


def merge_configs(file_config: RunConfig, overrides: RunConfig) -> RunConfig:
    """Return `file_config` with `overrides` applied.

    An override replaces the file's value or sweep of the same key, and of the keys that it
    excludes or includes. The settings of a method or add-on are dropped with it.
    """
    _check_conflicts(file_config)
    _check_conflicts(overrides)
    given_keys = overrides.get_keys()
    replaced_keys = given_keys | _find_excluded_keys(given_keys)
    if "epochs" in given_keys:
        replaced_keys |= {key for key in file_config.get_keys() if key.endswith("epochs")}

    merged = _replace_keys(file_config, overrides, replaced_keys)
    removed_components = file_config.get_component_names() - merged.get_component_names()
    for key in file_config.get_keys():
        if key.rpartition(".")[0] in removed_components:
            replaced_keys.add(key)
    return _replace_keys(file_config, overrides, replaced_keys)


def _replace_keys(base: RunConfig, overrides: RunConfig, keys: Collection[str]) -> RunConfig:
    def omit_keys(values: Json) -> Json:
        return {key: value for key, value in values.items() if key not in keys}

    return RunConfig(
        omit_keys(base.options) | overrides.options,
        omit_keys(base.settings) | overrides.settings,
        omit_keys(base.sweep) | overrides.sweep,
        base.resolved,
    )


def _find_excluded_keys(keys: Collection[str]) -> set[str]:
    excluded = set()
    for alternatives in _ALTERNATIVES:
        for alternative in alternatives:
            if not alternative.isdisjoint(keys):
                excluded |= set().union(*alternatives) - alternative
    return excluded


def _check_conflicts(config: RunConfig) -> None:
    for key in config.sweep:
        if key in config.options or key in config.settings:
            raise UserError(f"{key} is both given and swept. Give it once.")
    keys = config.get_keys()
    for key in sorted(keys):
        for other_key in sorted(_find_excluded_keys([key]) & keys):
            raise UserError(f"{key} and {other_key} exclude each other. Give one of them.")


def format_config(config: RunConfig) -> str:
    """Return the options, settings and resolved plan of `config` as TOML."""
    options = {key: value for key, value in config.options.items() if value is not None}
    document = {key: _to_toml_value(value) for key, value in (options | config.settings).items()}
    document["resolved"] = {key: _to_toml_value(value) for key, value in config.resolved.items()}
    return tomli_w.dumps(document)


def _to_toml_value(value: Any) -> Any:
    if value is None:
        return "none"
    return os.fspath(value) if isinstance(value, os.PathLike) else value
