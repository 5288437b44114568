"""The checks of a plan's arguments that import no method or add-on, and therefore no torch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from everlearn import registry
from everlearn.config.recipes import RECIPES
from everlearn.config.setting_keys import list_setting_keys, nest_settings, parse_settings
from everlearn.config.settings import Settings
from everlearn.errors import UserError, make_unknown_name_error


def check_plan_arguments(
    methods: Iterable[str],
    addons: Iterable[str],
    recipe: str | None,
    settings: Mapping[str, Any],
    component_names: Collection[str],
) -> None:
    """Raise UserError for an unknown name, or an invalid key or value of a shared setting.

    `Plan` checks the rest: the components' own settings, and whether they can be combined.

    Args:
        methods: The names of the given methods.
        addons: The names of the given add-ons.
        recipe: The name of the given recipe, if any.
        settings: The given values by full key.
        component_names: The methods and add-ons whose settings may be among `settings`.
    """
    for name in methods:
        registry.require_component("methods", name)
    for name in addons:
        registry.require_component("addons", name)
    if recipe:
        check_recipe(recipe)
    shared = {key: settings[key] for key in settings if _get_owner(key) not in component_names}
    check_setting_keys(shared, list_setting_keys(Settings), component_names)
    if "epochs" in shared:
        shared.setdefault("first.epochs", shared.pop("epochs"))
    shared.pop("backbone", None)  # it may be a module
    # No field's validity depends on another, so any recipe can supply the remaining ones.
    values = parse_settings(Settings, nest_settings(RECIPES["fast"] | shared))
    registry.require_component("selectors", values.exemplars)


def check_recipe(recipe: str) -> None:
    """Raise UserError unless `recipe` is the name of a recipe."""
    if recipe not in RECIPES:
        raise make_unknown_name_error("recipe", recipe, RECIPES)


def check_setting_keys(
    keys: Iterable[str], known_keys: Sequence[str], component_names: Collection[str]
) -> None:
    """Raise UserError for the first of `keys` that is neither "epochs" nor in `known_keys`.

    Args:
        keys: The keys that the user gave.
        known_keys: The valid keys, from which the error suggests one.
        component_names: The methods and add-ons in use.
    """
    for key in keys:
        if key != "epochs" and key not in known_keys:
            raise _make_unknown_setting_error(key, known_keys, component_names)


def _get_owner(key: str) -> str:
    return key.partition(".")[0]


def _make_unknown_setting_error(
    key: str, known_keys: Sequence[str], component_names: Collection[str]
) -> UserError:
    owner = _get_owner(key)
    for group, option in (("methods", "--method"), ("addons", "--add")):
        if owner in registry.REGISTRY[group] and owner not in component_names:
            return UserError(
                f"The setting {key} belongs to {owner}, which is not in use. "
                f"Add {option} {owner}, or leave the setting out."
            )
    error = make_unknown_name_error("setting", key, known_keys)
    if owner in (*component_names, *Settings.model_fields):
        return error
    return UserError(f"{error} A method's or add-on's own key starts with its name, as dlc.rank.")
