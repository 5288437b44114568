"""One method with one seed and class order. Its directory holds the model, scores and logs."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from everlearn.benchmark.loggers import (
    LOG_FILENAME,
    FileLogger,
    Logger,
    LoggingProgress,
    TensorBoardLogger,
    WandbLogger,
)
from everlearn.benchmark.protocol import Protocol
from everlearn.benchmark.repeat_config import CONFIG_FILENAME, format_repeat_config
from everlearn.benchmark.schema import RunResult
from everlearn.benchmark.scoring import Scorer, summarize_nearest_mean
from everlearn.callbacks import Progress
from everlearn.data.datasets.source_paths import get_data_name
from everlearn.data.io.codec import LOSSLESS_QUALITY
from everlearn.errors import UserError
from everlearn.inference.cached_features import use_feature_cache
from everlearn.learner.learner import Learner
from everlearn.learner.plan import Plan
from everlearn.learner.stored_plan import describe_for_storage
from everlearn.nn.cost import count_head_parameters, count_parameters
from everlearn.runtime import distributed
from everlearn.storage import Json, acquire_write_lock, read_json, replace_file, to_json
from everlearn.storage.feature_cache import FeatureCache

RECORD_FILENAME = "run.json"
_LOGGED_SCORES = ("accuracy", "top5", "task_aware")


def format_run_name(method: str, addons: Iterable[str], seed: int, order_seed: int | None) -> str:
    """Return the name of a run's directory. An `order_seed` of None is omitted."""
    name = f"{'+'.join([method, *addons])}-seed{seed}"
    return name if order_seed is None else f"{name}-order{order_seed}"


@dataclass(frozen=True)
class Run:
    """Everything that is needed to execute a run. It can be pickled for a job.

    Attributes:
        output_directory: The parent of the run's directory.
        plan: The method, add-ons and settings.
        protocol: The data and the tasks.
        device: The name of the device.
        precision: The name of the precision.
        options: The recorded values that are in neither the plan nor the protocol.
        user_settings: The settings that the user gave, for config.toml.
        tensorboard: Whether to log to TensorBoard.
        wandb: Whether to log to Weights & Biases.
        feature_cache: The cache of the backbone's features, if the run uses one.
        is_in_sweep: Whether `output_directory` is that of a sweep point.
        has_order_in_name: Whether `name` includes the class order's seed.
    """

    output_directory: Path
    plan: Plan
    protocol: Protocol
    device: str
    precision: str
    options: Json
    user_settings: Mapping[str, Any] = field(default_factory=dict)
    tensorboard: bool = False
    wandb: bool = False
    feature_cache: FeatureCache | None = None
    is_in_sweep: bool = False
    has_order_in_name: bool = False

    @property
    def name(self) -> str:
        plan = self.plan
        order_seed = self.protocol.split_config.order_seed if self.has_order_in_name else None
        return format_run_name(plan.method_name, plan.addons, plan.settings.seed, order_seed)

    @property
    def display_name(self) -> str:
        """The run's directory, relative to the `out` of its command."""
        return f"{self.output_directory.name}/{self.name}" if self.is_in_sweep else self.name

    @cached_property
    def stored_plan(self) -> Json:
        return describe_for_storage(self.plan)  # cached, since it hashes any local weights

    @property
    def settings(self) -> Json:
        return self.protocol.settings | self.options | self.stored_plan

    @property
    def directory(self) -> Path:
        return self.output_directory / self.name

    @property
    def is_finished(self) -> bool:
        record = self._read_record()
        return bool(record["result"]) and len(record["scores"]) == len(self.protocol.tasks)

    def validate_settings(self, restarts: bool = False) -> None:
        """Raise what `execute` would raise for an invalid setting, and write nothing.

        Args:
            restarts: Whether the saved model is about to be deleted, and so is ignored.
        """
        tasks = self.protocol.tasks
        train = self.protocol.dataset.train
        sample = self.plan.encode_for_memory(train.limit_per_class(1))
        self.plan.compute_memory_budgets(sample, sum(map(len, tasks)))
        if restarts:
            learner = Learner(None, self.plan, device=self.device, precision=self.precision)
        else:
            learner = self._load_learner(self._read_record())
        learned_count = len(learner.tasks)
        if learned_count > len(tasks):
            raise UserError(
                f"{self.directory} has learned {learned_count} tasks, more than "
                f"`tasks={len(tasks)}`. Raise `tasks`, or use another `out`."
            )
        if learned_count < len(tasks):
            learner.rehearse(train.select(tasks[learned_count]))

    def execute(self, progress: Progress) -> None:
        """Train and score the remaining tasks, and store the result in run.json."""
        # A job may outlive the command that started it, and with it that command's lock.
        lock = (
            acquire_write_lock(self.directory) if distributed.is_main_process() else nullcontext()
        )
        with lock, use_feature_cache(self.feature_cache):
            record = self._read_record()
            learner = self._load_learner(record)
            task_count = len(self.protocol.tasks)
            self._write_record(record)
            self._write_config(learner, replaces=len(record["scores"]) < task_count)
            progress.run_started(self.display_name, len(record["scores"]), task_count)

            scorer = None
            if len(record["scores"]) < task_count:
                with self._open_loggers() as loggers:
                    for index in range(len(record["scores"]), task_count):
                        scorer = self._execute_task(index, learner, record, loggers, progress)
            if record["result"] is None:
                scorer = scorer or self._create_scorer(learner)
                record["result"] = self._build_result(learner, record, scorer)
                self._write_record(record)

    def _execute_task(
        self,
        index: int,
        learner: Learner,
        record: Json,
        loggers: Sequence[Logger],
        progress: Progress,
    ) -> Scorer:
        """Train task `index` unless it is committed already, and add its scores to `record`."""
        if index == len(learner.tasks):
            images = self.protocol.dataset.train.select(self.protocol.tasks[index])
            learner.learn(images, LoggingProgress(loggers, progress))
        start_time = time.monotonic()
        scorer = self._create_scorer(learner)
        scores = scorer.score_task(self.options["analyse"] and distributed.is_main_process())
        record["scores"].append(scores)
        record["seconds"] += learner.tasks[-1].seconds + time.monotonic() - start_time
        record["result"] = None  # that of an earlier run with fewer tasks is out of date
        served_scores = scores["views"]["served"]
        for logger in loggers:
            logger.log_scores(index + 1, {key: served_scores[key] for key in _LOGGED_SCORES})
        self._write_record(record)
        progress.task_scored(index + 1, served_scores["accuracy"])
        return scorer

    def _create_scorer(self, learner: Learner) -> Scorer:
        return Scorer(learner, self.protocol.dataset.test.select(learner.classes))

    @contextmanager
    def _open_loggers(self) -> Iterator[list[Logger]]:
        with ExitStack() as stack:
            loggers: list[Logger] = []
            if distributed.is_main_process():
                loggers.append(FileLogger(self.directory / LOG_FILENAME))
                if self.tensorboard:
                    tensorboard_logger = TensorBoardLogger(self.directory / "tensorboard")
                    loggers.append(stack.enter_context(tensorboard_logger))
                if self.wandb:
                    out = (
                        self.output_directory.parent if self.is_in_sweep else self.output_directory
                    )
                    group = out.resolve().name
                    logger = WandbLogger(self.directory, self.display_name, group, self.settings)
                    loggers.append(stack.enter_context(logger))
            yield loggers

    def _read_record(self) -> Json:
        path = self.directory / RECORD_FILENAME
        if path.exists():
            return read_json(path)
        return {"settings": self.settings, "scores": [], "seconds": 0, "result": None}

    def _write_record(self, record: Json) -> None:
        if distributed.is_main_process():
            # Its size is quadratic in the task count, and indenting is ten times slower.
            replace_file(self.directory / RECORD_FILENAME, to_json(record, indent=None))

    def _write_config(self, learner: Learner, replaces: bool) -> None:
        path = self.directory / CONFIG_FILENAME
        if distributed.is_main_process() and (replaces or not path.exists()):
            content = format_repeat_config(learner, self.protocol, self.options, self.user_settings)
            replace_file(path, content)

    def _load_learner(self, record: Json) -> Learner:
        learner = Learner(
            self.directory / "model", self.plan, device=self.device, precision=self.precision
        )
        # The model is one task ahead if the run was stopped between a commit and its scoring.
        if len(learner.tasks) - len(record["scores"]) not in (0, 1):
            raise UserError(
                f"The model in {self.directory} no longer fits its scores. Use another `out`."
            )
        return learner

    def _build_result(self, learner: Learner, record: Json, scorer: Scorer) -> RunResult:
        state = learner.state
        settings = self.plan.settings
        task_scores = record["scores"]
        views = {view: scorer.summarize_view(view, task_scores) for view in state.serving.views}
        stored_count = len(state.memory) + len(state.held_out)
        stored_bytes = state.memory.get_stored_bytes().sum()
        stored_bytes += state.held_out.get_stored_bytes().sum()
        is_lossy = state.memory.is_encoded and settings.quality < LOSSLESS_QUALITY
        memory_rule = "a total, shared equally between the classes"
        if settings.memory_per_class:
            memory_rule = f"{settings.memory_per_class} for each class"
        result = {
            "method": self.plan.method_name,
            "addons": list(self.plan.addons),
            "seed": settings.seed,
            "data_name": get_data_name(self.protocol.split_config.data),
            # A resumed model keeps its own value of a setting that it predates.
            "settings": self.settings | describe_for_storage(learner.plan, self.stored_plan),
            "environment": learner.device.describe_environment(),
            "classes": [task.classes for task in learner.tasks],
            **views.pop("served"),
            "seconds": record["seconds"],
            "parameters": task_scores[-1]["parameters"],
            "head_parameters": count_head_parameters(learner.predictor().network),
            "backbone_parameters": count_parameters(state.main.backbone),
            "macs": task_scores[-1]["macs"],
            "plain_macs": learner.predictor().plain_macs,
            "exemplars": stored_count,
            "compressed": stored_count > 0 and is_lossy,
            "memory_rule": memory_rule,
            "held_out": len(state.held_out),
            "memory_bytes": int(stored_bytes),
            "model": f"{self.name}/model",
            "nme": summarize_nearest_mean(task_scores),
            "analysis": scorer.summarize_analysis(task_scores),
            **views,
        }
        return cast(RunResult, result)  # methods and add-ons choose the views' keys
