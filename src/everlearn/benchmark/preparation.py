"""From a command's options to its runs, checked against the saved runs. Nothing is written."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from everlearn import registry
from everlearn.benchmark.cache_options import can_cache_features
from everlearn.benchmark.estimates import compute_memory_budget
from everlearn.benchmark.option_checks import parse_budget
from everlearn.benchmark.protocol import DatasetCache, Protocol, SplitConfig
from everlearn.benchmark.run_directory import RunKey, SavedRun, check_deletable, read_saved_runs
from everlearn.benchmark.single_run import Run
from everlearn.config.applicability import BENCHMARK_RULES, Rule, refuse_unused_settings
from everlearn.data.datasets import parquet
from everlearn.data.datasets.sources import Dataset
from everlearn.errors import UserError
from everlearn.learner.plan import Plan, describe_differences
from everlearn.learner.stored_plan import compare_stored_plans
from everlearn.runtime.device import Device
from everlearn.storage.feature_cache import FeatureCache

_FIXED_CROP = {"fit": "crop", "photo_size": 224}  # of runs that predate the setting `fit`
_PLAN_NAMES = ("method", "addons", "recipe")


@dataclass(frozen=True)
class ExperimentConfig:
    """The options for one output directory. Each method runs with each seed and class order.

    Attributes:
        order_seeds: The seeds of the class orders; [None] for an explicit order.
        settings: The user's settings.
        defaults: The settings of a published protocol, which `settings` override.
        resolved: The table [resolved] of a config file.
        is_in_sweep: Whether `out` is the directory of a sweep point.

    The other attributes are parameters of `run`.
    """

    out: Path
    split_config: SplitConfig
    methods: Sequence[str]
    addons: Sequence[str]
    recipe: str | None
    seeds: Sequence[int]
    order_seeds: Sequence[int | None]
    settings: Mapping[str, Any]
    device: str
    precision: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    resolved: Mapping[str, Any] = field(default_factory=dict)
    budget: str | None = None
    feature_cache: FeatureCache | None = None
    analyse: bool = False
    tensorboard: bool = False
    wandb: bool = False
    overwrite: bool = False
    is_in_sweep: bool = False


class Experiment(NamedTuple):
    """The runs of one output directory.

    Attributes:
        config: The options.
        runs: The runs to execute.
        retained: The saved runs that remain, including those that are resumed.
        obsolete: The saved runs that `overwrite` deletes.
    """

    config: ExperimentConfig
    runs: list[Run]
    retained: list[SavedRun]
    obsolete: list[SavedRun]


def prepare_experiments(configs: Sequence[ExperimentConfig]) -> list[Experiment]:
    """Return the runs of each of `configs`, or raise UserError for what would fail in one later."""
    datasets = DatasetCache()
    factories = [_RunFactory(config, datasets) for config in configs]
    for factory in factories:  # loading data takes seconds, so first check what needs none
        for key in factory.keys:
            factory.make_plan(key, {})
    experiments = [_prepare_experiment(factory) for factory in factories]
    _refuse_unused_options(experiments)
    return experiments


def _prepare_experiment(factory: _RunFactory) -> Experiment:
    retained, obsolete = _partition_saved_runs(factory)
    saved_by_key = {saved.key: saved for saved in retained if not saved.is_copy}
    order_seeds = {key.order_seed for key in (*factory.keys, *saved_by_key)}
    obsolete_directories = {saved.directory for saved in obsolete}
    runs = []
    for key in factory.keys:
        saved = saved_by_key.get(key)
        run = factory.make_run(key, saved)
        has_order_in_name = saved.directory != run.directory if saved else len(order_seeds) > 1
        run = replace(run, has_order_in_name=has_order_in_name)
        run.validate_settings(restarts=run.directory in obsolete_directories)
        runs.append(run)
    return Experiment(factory.config, runs, retained, obsolete)


def _refuse_unused_options(experiments: Sequence[Experiment]) -> None:
    """Raise UserError for a setting or option that affects no run of `experiments`."""
    configs = [experiment.config for experiment in experiments]
    runs = [run for experiment in experiments for run in experiment.runs]
    retained = [saved for experiment in experiments for saved in experiment.retained]
    # A saved run's options must be repeated to add to its directory, whatever their effect.
    saved_keys = {key for saved in retained for key in (*saved.settings, "epochs")}
    given_keys = dict.fromkeys(key for config in configs for key in config.settings)
    image_sizes = {run.protocol.dataset.train.size for run in runs}
    size_rule = Rule(
        "photo_size",
        "the images of this data set are not resized to it",
        lambda values: (values["photo_size"],) * 2 not in image_sizes,
    )
    refuse_unused_settings(
        [key for key in given_keys if key not in saved_keys],
        [run.plan.to_dict() for run in runs],
        [*BENCHMARK_RULES, size_rule],
    )
    has_budget = any(config.budget for config in configs)
    if has_budget and not retained and all(run.plan.method_name == "joint" for run in runs):
        raise UserError("`budget` cannot limit joint, which keeps every image. Leave it out.")


class _RunFactory:
    """Creates the runs of `config`, which share their protocols and memory budgets."""

    def __init__(self, config: ExperimentConfig, datasets: DatasetCache) -> None:
        combinations = product(config.methods, config.seeds, config.order_seeds)
        self.keys = list(dict.fromkeys(RunKey(*values) for values in combinations))
        if not self.keys:
            raise UserError(
                "There is nothing to run. Give at least one method, seed and class order."
            )
        self.config = config
        self.saved_runs = read_saved_runs(config.out)
        self._datasets = datasets
        self._device = Device.resolve(config.device, config.precision)
        self._budget = parse_budget(config.budget)
        self._protocols: dict[int | None, Protocol] = {}
        self._memory_by_method: dict[str, str] = {}
        predates_fit = any("fit" not in saved.settings for saved in self.saved_runs)
        self._resumes_fixed_crop = predates_fit and not config.overwrite
        if not config.overwrite:
            for saved in self.saved_runs:
                if self._has_same_budget(saved):
                    self._memory_by_method[saved.key.method] = saved.settings["memory"]

    def make_plan(
        self, key: RunKey, data_defaults: Mapping[str, Any], memory: str | None = None
    ) -> Plan:
        """Return the plan of `key`. `memory` is what a budget leaves for exemplars, if known."""
        config = self.config
        settings = self._get_settings(key)
        defaults = {**data_defaults, **config.defaults}
        overrides: dict[str, Any] = {"seed": key.seed}
        if self._budget:
            overrides["memory"] = memory or f"{self._budget}B"

        def resolve_plan() -> Plan:
            return Plan.resolve(
                key.method, config.addons, config.recipe, settings, defaults=defaults | overrides
            )

        plan = resolve_plan()
        resolved = dict(config.resolved)
        resolved.pop("data_hash", None)
        values = plan.to_dict()
        names = {name: resolved.pop(name, values[name]) for name in _PLAN_NAMES}
        if resolved and names.items() <= values.items():
            defaults |= resolved
            plan = resolve_plan()
        return plan

    def make_run(self, key: RunKey, saved: SavedRun | None) -> Run:
        """Return the run of `key`. `saved` is its earlier record, if any."""
        config = self.config
        protocol = self._get_protocol(key)
        defaults = dict(protocol.dataset.defaults)
        if config.recipe == "paper":
            defaults |= protocol.dataset.published
        plan = self.make_plan(key, defaults)
        if self._budget:
            plan = self.make_plan(key, defaults, self._get_memory(plan, protocol, saved))
        options: dict[str, Any] = {"budget": self._budget, "analyse": config.analyse}
        options |= registry.get_source_hashes(
            key.method, plan.addons, plan.settings.backbone, plan.settings.exemplars
        )
        return Run(
            config.out,
            plan,
            protocol,
            config.device,
            config.precision,
            options,
            user_settings=self._get_settings(key),
            tensorboard=config.tensorboard,
            wandb=config.wandb,
            feature_cache=config.feature_cache if can_cache_features(plan) else None,
            is_in_sweep=config.is_in_sweep,
        )

    def _get_settings(self, key: RunKey) -> dict[str, Any]:
        return _omit_method_settings(self.config.settings, set(self.config.methods) - {key.method})

    def _get_protocol(self, key: RunKey) -> Protocol:
        if key.order_seed not in self._protocols:
            split_config = self.config.split_config._replace(order_seed=key.order_seed)
            if not isinstance(split_config.data, Dataset):
                load_options = {**split_config.load_options, **self._get_resize_options(key)}
                split_config = split_config._replace(load_options=load_options)
            protocol = Protocol.create(split_config, self._datasets)
            data_hash = protocol.settings["data_hash"]
            if self.config.resolved.get("data_hash", data_hash) != data_hash:
                warnings.warn(
                    "The data differs from that of the run that wrote this config file. The "
                    "settings under [resolved] still apply.",
                    stacklevel=1,
                )
            self._protocols[key.order_seed] = protocol
        return self._protocols[key.order_seed]

    def _get_resize_options(self, key: RunKey) -> Mapping[str, Any]:
        """Return the keywords of `load_data` that the user's settings select."""
        data = self.config.split_config.data
        if self._resumes_fixed_crop and isinstance(data, str | os.PathLike):
            path = Path(data).expanduser()
            # Those runs resized only image files, not Parquet rows or built-in arrays.
            if not path.exists() or (path.is_dir() and parquet.find_dataset(path)):
                return {}
            return _FIXED_CROP
        values = self.make_plan(key, {}).to_dict()
        return {name: values[name] for name in _FIXED_CROP if name in self.config.settings}

    def _has_same_budget(self, saved: SavedRun) -> bool:
        return bool(self._budget) and saved.settings["budget"] == self._budget

    def _get_memory(self, plan: Plan, protocol: Protocol, saved: SavedRun | None) -> str:
        """Return the `memory` setting that the budget leaves. A saved run keeps its own."""
        assert self._budget
        if saved and self._has_same_budget(saved):
            return saved.settings["memory"]
        if plan.method_name not in self._memory_by_method:
            self._memory_by_method[plan.method_name] = compute_memory_budget(
                plan, self._budget, protocol.all_tasks, protocol.dataset.train.size, self._device
            )
        return self._memory_by_method[plan.method_name]


def _omit_method_settings(settings: Mapping[str, Any], methods: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.partition(".")[0] not in methods}


def _partition_saved_runs(factory: _RunFactory) -> tuple[list[SavedRun], list[SavedRun]]:
    """Return the saved runs to retain, and those to delete. Raises UserError for a conflict."""
    config = factory.config
    shares_order = any(saved.key.order_seed in config.order_seeds for saved in factory.saved_runs)
    retained = []
    obsolete = []
    for saved in factory.saved_runs:
        if not registry.find_component("methods", saved.key.method):
            raise UserError(
                f"{config.out} holds a run of {saved.key.method}, which comes from a plugin. "
                "Give that --plugin too, or use another `out`."
            )
        key = saved.key
        if not shares_order or None in (key.order_seed, *config.order_seeds):
            key = key._replace(order_seed=config.order_seeds[0])
        changes = _find_changes(saved, factory.make_run(key, saved), config.methods)
        if config.overwrite and not saved.is_copy and (changes or saved.key in factory.keys):
            check_deletable(saved)
            obsolete.append(saved)
        elif changes:
            raise UserError(
                f"{saved.directory} is a run with other settings: {changes}. Repeat the earlier "
                "command to resume it, use another `out`, or give `overwrite` to delete it."
            )
        else:
            retained.append(saved)
    return retained, obsolete


def _find_changes(saved: SavedRun, run: Run, methods: Collection[str]) -> str:
    """Compare `saved` with `run`. Its method's settings count only if that is among `methods`."""
    settings = _omit_method_settings(saved.settings, {saved.key.method}.difference(methods))
    settings.setdefault("task_sizes", None)  # an earlier release had only `base` and `inc`
    plan_changes = compare_stored_plans(settings, run.stored_plan)
    other_changes = describe_differences(settings, run.protocol.settings | run.options)
    return "; ".join(filter(None, [other_changes, plan_changes]))
