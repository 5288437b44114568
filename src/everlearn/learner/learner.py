"""A classifier that learns new classes one task at a time."""

import copy
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from everlearn.callbacks import Progress
from everlearn.core import Edit, LabelMap, State, Task
from everlearn.data.datasets.torch_datasets import LabeledData, to_images
from everlearn.data.images import Images
from everlearn.errors import UserError
from everlearn.inference.predictor import Prediction, Predictor, create_predictor
from everlearn.inference.scores import Scores, score_prediction
from everlearn.inference.thresholds import calibrate_policy, choose_threshold
from everlearn.learner.erasure import (
    apply_label_map,
    erase_photos,
    erase_retired,
    remove_relabelled,
)
from everlearn.learner.plan import Plan
from everlearn.learner.stage_checks import dry_run_plugin_edits, has_plugin_stages
from everlearn.learner.stored_plan import (
    apply_legacy_values,
    describe_for_storage,
    find_plan_changes,
    omit_unchanged_weights,
)
from everlearn.learner.task_setup import (
    create_initial_state,
    prepare_task,
    resolve_preprocess,
    validate_pixels,
    warn_of_revived_classes,
)
from everlearn.learner.task_training import Review, describe_origin, find_checkpoint, train_task
from everlearn.learner.versions import (
    ModelVersion,
    TaskReport,
    load_version,
    remove_retired_names,
    save_version,
)
from everlearn.nn.backbones.user_module import (
    ModuleBackbone,
    is_module_name,
    provide_module,
    to_module_backbone,
)
from everlearn.runtime import distributed
from everlearn.runtime.device import Device
from everlearn.runtime.seeds import fork_seeded_rng
from everlearn.storage import ModelStore, PathLike
from everlearn.text import format_count
from everlearn.training.checkpoint import Checkpoint
from everlearn.training.stages import apply_edit
from everlearn_runtime.decoding.decode import Preprocess

# Guards the attributes that change together with a learner's version. It is never held during I/O.
_VERSION_LOCK = threading.Lock()


class Learner:
    """A class-incremental image classifier.

    Args:
        folder: The model directory to open or create. With None, nothing is saved.
        plan: How to learn. It must match the plan of an existing model, which is the default.
            A new model defaults to `Plan.make()`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "float32" or "bfloat16".
        backbone: For a model on your own `nn.Module`: the module to start from, or one of the
            saved model's architecture. A model directory holds weights, but no code.
    """

    def __init__(
        self,
        folder: PathLike | None = None,
        plan: Plan | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        backbone: nn.Module | ModuleBackbone | None = None,
    ) -> None:
        module = _to_module_argument(backbone)
        self.device = Device.resolve(device, precision)
        self.store = None if folder is None else ModelStore(folder)
        self.plan = plan or Plan.make(backbone=module)
        if module:
            self.plan = replace(self.plan, backbone_module=module)
        self._current = ModelVersion()
        self._initial_state: State | None = None  # created early if `preprocess` needs its size
        self.refresh()
        if module:
            self._check_module(module)
        if plan and self._current.stored_plan:
            changes = find_plan_changes(self._current.stored_plan, plan)
            if changes:
                raise UserError(
                    f"{folder} was trained with other settings: {changes}. "
                    "Give the same settings, or use another folder."
                )

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        device: str = "auto",
        precision: str = "auto",
        backbone: nn.Module | ModuleBackbone | None = None,
    ) -> Self:
        """Open the model in `folder`, which must exist. The arguments are the constructor's."""
        ModelStore(folder).require_version()
        return cls(folder, device=device, precision=precision, backbone=backbone)

    @property
    def classes(self) -> tuple[str, ...]:
        """Every class learned, in the order of the logits."""
        return self._label_map.classes

    @property
    def tasks(self) -> tuple[TaskReport, ...]:
        """A report for each task learned."""
        return self._current.tasks

    @property
    def version(self) -> int:
        """The number of the loaded version; 0 if nothing is saved."""
        return self._current.number

    @property
    def state(self) -> State:
        """The networks, the memory and all else that has been learned."""
        if self._current.state is None:
            raise UserError("This model knows no classes yet. Call learn first.")
        return self._current.state

    @property
    def preprocess(self) -> Preprocess:
        """The transform from a photo to this model's input."""
        state = self._current.state or self._initial_state
        if state is None:
            with fork_seeded_rng(self.device, self.plan.settings.seed, "blank"):
                state = create_initial_state(self.plan, None)
            self._initial_state = state
        return resolve_preprocess(state, self.plan.settings)

    def learn(
        self,
        images: LabeledData,
        progress: Progress | None = None,
        review: Review | None = None,
        *,
        relabel: bool = False,
    ) -> TaskReport:
        """Learn one task and commit it. Known classes are extended; new ones are appended.

        If this is interrupted, the model is unchanged, and the same call resumes the task.

        Args:
            images: `Images`, or a torch `Dataset` of (image, label) items.
            progress: Receives the training events.
            review: Called on the resulting state before the commit. It returns notes for the
                version's manifest, or raises `UserError` to refuse the result.
            relabel: Whether a source file that is learned already is forgotten first, in the same
                commit, so that it has only its label in `images`.
        """
        images = self._to_images(images)
        with self.acquire_write_lock(), provide_module(self.plan.backbone_module):
            origin = describe_origin(self._current, self.plan, images)
            checkpoint = find_checkpoint(self.store, origin)
            if checkpoint:
                self.plan = apply_legacy_values(checkpoint.origin["plan"], self.plan)
            state, task = self._prepare_task(images, relabel)
            warn_of_revived_classes(self._label_map, images)
            distributed.barrier()  # until every process has read the checkpoint
            if checkpoint:
                checkpoint.state.label_map = state.label_map  # an earlier release's has no history
            else:
                checkpoint = Checkpoint(origin, state)
                if self._writable_store:
                    self._writable_store.discard_checkpoint()
            progress = progress or Progress()
            notes = train_task(
                checkpoint, task, self.plan, self.store, self.device, progress, review
            )
            known_classes = set(self.classes)
            new_classes = tuple(
                name for name in state.label_map.classes if name not in known_classes
            )
            report = TaskReport(new_classes, len(images), checkpoint.seconds)
            change = (
                f"learned {format_count(len(images), 'image')} and "
                f"{format_count(len(new_classes), 'new class')}"
            )
            if relabel:
                change += ", with relabelling"
            self._commit_state(checkpoint.state, change, report, notes)
        return report

    def forget(self, content_hashes: Collection[int], review: Review | None = None) -> None:
        """Erase what the model stores of some source files, and commit the result.

        A class that loses its last image is retired. Weights that gradients trained do not change.

        Args:
            content_hashes: Values of `state.seen.content_hashes`.
            review: As for `learn`.
        """
        hashes = torch.tensor(sorted(set(content_hashes)), dtype=torch.long)
        if not len(hashes) or not torch.isin(hashes, self.state.seen.content_hashes).all():
            raise UserError(
                "content_hashes is empty, or has the hash of a file that the model has not "
                "learned. Give values of state.seen.content_hashes."
            )
        with self.acquire_write_lock():
            state = erase_photos(self.state, hashes, self.device)
            notes = review(state) if review else None
            self._commit_state(state, f"forgot {format_count(len(hashes), 'photo')}", notes=notes)

    def rehearse(self, images: LabeledData) -> None:
        """Raise what `learn(images)` would raise before training. Nothing is trained or written."""
        images = self._to_images(images)
        with provide_module(self.plan.backbone_module):
            find_checkpoint(self.store, describe_origin(self._current, self.plan, images))
            state, task = self._prepare_task(images)
            for stage in self.plan.build_stages(task):
                if isinstance(stage, Edit) and stage.role == "prepare":
                    apply_edit(stage, state, task, self.device, Progress())

    def predictor(self, view: str = "served") -> Predictor:
        """Return the predictor of `view`: "served", or one kept for comparison, such as "base"."""
        predictors = self._current.predictors
        if view not in predictors:
            predictors[view] = create_predictor(self.state, self.device, view)
        return predictors[view]

    def predict(
        self,
        pixels: Any,
        *,
        compute: float | None = None,
        max_disagreement: float | None = None,
        threshold: float | None = None,
    ) -> Prediction:
        """Classify images. By default no image exits early, and the setting `mirror` applies.

        Args:
            pixels: uint8 RGB images (N, height, width, 3), as an array or a tensor.
            compute: With early exits, a budget as a fraction of the plain network's multiply-adds.
            max_disagreement: With early exits, the percentage of images whose label may differ from
                the full network's, at 95% confidence.
            threshold: With early exits, the confidence at which an image exits.
        """
        if compute is not None and threshold is not None:
            raise UserError("compute chooses the threshold, and both are given. Give one of them.")
        if max_disagreement is not None and threshold is not None:
            raise UserError("max_disagreement chooses the threshold. Give only one of the two.")
        predictor = self.predictor()
        if threshold is None:
            threshold = choose_threshold(self.state, predictor, compute, max_disagreement)
        return predictor.predict(validate_pixels(pixels, self._input_size), threshold)

    def evaluate(self, images: LabeledData, *, compute: float | None = None) -> Scores:
        """Return the accuracy among all classes learned, without task labels.

        Args:
            images: `Images`, or a torch `Dataset` of (image, label) items, of learned classes.
            compute: As for `predict`.
        """
        images = self._to_images(images)
        unknown = [name for name in images.get_present_classes() if name not in self.classes]
        if unknown:
            raise UserError(
                f"The model has not learned {len(unknown)} of these classes, such as "
                f"{unknown[0]!r}. Learn them, or score images.select(learner.classes)."
            )
        images = images.select(self.classes)
        return score_prediction(self.predict(images.pixels, compute=compute), images.labels)

    def calibrate(self, pixels: Any) -> None:
        """Choose the exit thresholds from unlabeled `pixels`, until the next `learn`."""
        state = self.state
        pixels = validate_pixels(pixels, self._input_size)
        policy = calibrate_policy(self.predictor(), pixels)
        view = replace(state.serving.views["served"], policy=policy)
        serving = replace(state.serving, views=state.serving.views | {"served": view})
        with self.acquire_write_lock():
            self._commit_state(replace(state, serving=serving), "chose exit thresholds")

    def rename(self, old: str, new: str) -> None:
        """Rename the class `old` to `new`."""
        label_map = self.state.label_map.rename_class(old, new)
        self._commit_label_map(label_map, f"renamed {old!r} to {new!r}")

    def merge(self, names: Sequence[str], into: str) -> None:
        """Predict `into`, a known class or a new name, in place of each class in `names`."""
        label_map = self.state.label_map.merge_classes(names, into)
        self._commit_label_map(label_map, f"merged {list(names)} into {into!r}")

    def retire(self, names: Sequence[str]) -> None:
        """Stop predicting the classes `names`, and erase what the model stores of them."""
        label_map = self.state.label_map.retire_classes(names)
        self._commit_label_map(label_map, f"retired {format_count(len(set(names)), 'class')}")

    def check_class_names(self, names: Collection[str]) -> None:
        """Raise `UserError` if a rename or a merge has replaced one of `names`."""
        self._label_map.check_not_former(names)

    def set_plan(self, plan: Plan) -> None:
        """Learn under `plan` from now on. After the first task, it must be from `revise_plan`."""
        self.plan = plan
        self._initial_state = None

    def revise_plan(
        self,
        settings: Mapping[str, Any],
        method: str | None = None,
        addons: Sequence[str] | None = None,
        recipe: str | None = None,
    ) -> Plan:
        """As `Plan.with_overrides`, but `settings` may repeat the path of the initial weights."""
        if self._current.stored_plan:
            settings = omit_unchanged_weights(self._current.stored_plan, settings)
        return self.plan.with_overrides(settings, method, addons, recipe)

    def refresh(self) -> None:
        """Load the directory's current version, unless it is the loaded one.

        If nothing has changed, this reads only `model.json` and one manifest.
        """
        if self.store:
            self.store.load_current(partial(self._load_version, self.store))

    def snapshot(self) -> Self:
        """Return a shallow copy at the directory's current version, unaffected by later updates."""
        self.refresh()
        with _VERSION_LOCK:
            return copy.copy(self)

    def load_parent_state(self) -> State | None:
        """Return the state of the version that this one was made from; None if there is none."""
        manifest = self._current.manifest
        if not (self.store and manifest and manifest["parent"]):
            return None
        with provide_module(self.plan.backbone_module):
            _, parent = load_version(self.store, manifest["parent"], self.device)
        return parent.state

    def acquire_write_lock(self) -> AbstractContextManager[None]:
        """Return a context in which this learner is the directory's only writer."""
        store = self._writable_store
        return store.lock_for_update(self.version) if store else nullcontext()

    @property
    def _label_map(self) -> LabelMap:
        state = self._current.state
        return state.label_map if state else LabelMap()

    @property
    def _input_size(self) -> tuple[int, int] | None:
        state = self._current.state or self._initial_state
        return state.main.size if state else None

    @property
    def _writable_store(self) -> ModelStore | None:
        return self.store if distributed.is_main_process() else None

    def _check_module(self, module: ModuleBackbone) -> None:
        name = self.plan.settings.backbone
        if not is_module_name(name) or (not self.version and name != module.name):
            raise UserError(
                f"backbone is the module {module.name}, and the plan's backbone is {name}. "
                "Leave backbone out, or start a new model with Plan.make(backbone=module)."
            )

    def _to_images(self, data: LabeledData) -> Images:
        images = to_images(data, self._input_size, lambda: self.preprocess)
        validate_pixels(images.pixels, self._input_size)
        return images

    def _prepare_task(self, images: Images, relabel: bool = False) -> tuple[State, Task]:
        previous_state = self._initial_state
        if self._current.state:  # an earlier release may have retired a class without erasing it
            previous_state = erase_retired(self._current.state, self.device)
            if relabel:
                previous_state = remove_relabelled(previous_state, images)
        state, task = prepare_task(previous_state, images, len(self.tasks), self.plan, self.device)
        if self.store and has_plugin_stages(self.plan):
            dry_run_plugin_edits(self.plan.build_stages(task), state, task, self.device)
        return state, task

    def _load_version(self, store: ModelStore, number: int) -> None:
        loaded = self._current
        manifest = store.read_manifest(number) if number else None
        if number == loaded.number and manifest == loaded.manifest:
            return
        plan = self.plan
        version = ModelVersion()
        if manifest:
            with provide_module(plan.backbone_module):
                plan, version = load_version(store, number, self.device)
        with _VERSION_LOCK:
            if self._current is loaded:  # otherwise another thread has set a newer version
                self.set_plan(replace(plan, backbone_module=self.plan.backbone_module))
                self._current = version

    def _commit_label_map(self, label_map: LabelMap, change: str) -> None:
        with self.acquire_write_lock():
            self._commit_state(apply_label_map(self.state, label_map, self.device), change)

    def _commit_state(
        self,
        state: State,
        change: str,
        report: TaskReport | None = None,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        """Make `state` the current version. `report` is given if it completes a task."""
        tasks = (*self.tasks, report) if report else self.tasks
        tasks = remove_retired_names(tasks, state.label_map)
        number = self._writable_store.get_next_version() if self._writable_store else 0
        state = replace(state, seen=state.seen.assign_version(number))
        if self._writable_store:
            stored_plan = describe_for_storage(self.plan, self._current.stored_plan)
            manifest_keys = {"change": change, "notes": notes or {}, "plan": stored_plan}
            version = save_version(
                self._writable_store, state, tasks, self.device, manifest_keys, report is not None
            )
        else:
            version = ModelVersion(state, tasks, self.version)
        with _VERSION_LOCK:
            self._current = version
            self._initial_state = None


def _to_module_argument(backbone: Any) -> ModuleBackbone | None:
    module = to_module_backbone(backbone)
    if backbone is not None and module is None:
        raise UserError(
            f"backbone={backbone!r} is not a torch.nn.Module. "
            "To choose a backbone by name, pass plan=Plan.make(backbone=name)."
        )
    return module
