"""A classifier in a directory, which learns from photo files and makes predictions for them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from everlearn.callbacks import Progress
from everlearn.config.settings import MAX_DROP, check_max_drop
from everlearn.data.class_names import normalize_class_names
from everlearn.data.listing.directories import normalize_unicode, resolve_existing_path
from everlearn.data.listing.label_file import LabelFileOptions
from everlearn.data.photos import warn_skipped
from everlearn.errors import UserError
from everlearn.inference.thresholds import choose_threshold
from everlearn.learner.learner import Learner
from everlearn.learner.plan import Plan
from everlearn.nn.backbones.user_module import ModuleBackbone
from everlearn.photos.audit import audit_photos
from everlearn.photos.calibration_photos import calibrate_exits, list_unlabelled_photos
from everlearn.photos.correction_results import AuditResult, ForgetResult
from everlearn.photos.embedding import embed_photos
from everlearn.photos.evaluation import CHECK_FILES, EvaluationSet
from everlearn.photos.forgetting import forget_photos
from everlearn.photos.output_kinds import check_photo_output
from everlearn.photos.plans import make_photo_plan
from everlearn.photos.prediction import create_image_model, predict_photos
from everlearn.photos.predictions_csv import format_predictions
from everlearn.photos.quality import warn_about_evaluation, warn_about_update
from everlearn.photos.rebuild import make_rebuild_plan, rebuild_model
from everlearn.photos.records import get_source_names, list_learned_photos
from everlearn.photos.results import (
    CalibrationResult,
    EvaluationResult,
    ExportResult,
    ImportResult,
    LearnedPhoto,
    LearnResult,
    PhotoPrediction,
    PredictionFailure,
    RebuildResult,
)
from everlearn.photos.sources import (
    PhotoSource,
    list_check_photos,
    list_files_to_forget,
    list_sources,
    make_check_source,
)
from everlearn.photos.unused_head import warn_of_unused_head
from everlearn.photos.update import learn_photos, resolve_fit
from everlearn.storage import ModelStore, PathLike
from everlearn.storage.output_files import write_output
from everlearn_runtime.inputs import ImageInput, list_images
from everlearn_runtime.prediction import ImageModel
from everlearn_runtime.serving.options import ServerOptions, check_serve_extra

if TYPE_CHECKING:
    from everlearn_runtime.serving.server import Server


class PhotoModel:
    """A versioned image classifier in a directory. Each method corresponds to one command.

    Every call uses the directory's current version, whichever process has set it. Threads may
    share one object: a call that reads the model uses one version from start to end. If the
    directory is deleted, the loaded version can still predict, evaluate and export.

    Args:
        folder: The model directory. The first `learn` creates it.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "float32" or "bfloat16".
        backbone: Your own module as the backbone of a new model. Give a module of the same
            architecture to reopen that model.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        device: str = "auto",
        precision: str = "auto",
        backbone: nn.Module | ModuleBackbone | None = None,
    ) -> None:
        self.store = ModelStore(folder)
        self._learner = Learner(folder, device=device, precision=precision, backbone=backbone)
        self._backbone = backbone

    @property
    def learner(self) -> Learner:
        """The underlying learner, at the directory's current version."""
        if not self._is_directory_deleted():
            self._learner.refresh()
        return self._learner

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names of the current version. Empty before the first `learn`."""
        return self.learner.classes

    def _get_trained_learner(self) -> Learner:
        self.store.require_version()
        return self.learner

    def _get_snapshot(self) -> Learner:
        """Return the current version for reading, or the loaded one if the directory is gone."""
        if self._is_directory_deleted():
            return copy.copy(self._learner)
        return self._get_trained_learner().snapshot()

    def _is_directory_deleted(self) -> bool:
        return bool(self._learner.version) and not self.store.path.exists()

    def learn(
        self,
        photos: PathLike,
        *,
        labels: PathLike | None = None,
        classes: str | None = None,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        check: PathLike | None = None,
        check_labels: PathLike | None = None,
        max_drop: float = MAX_DROP,
        relabel: bool = False,
        method: str | None = None,
        addons: Sequence[str] | None = None,
        recipe: str | None = None,
        settings: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> LearnResult:
        """Create the model, or add classes and photos to it as a new version.

        Args:
            photos: A directory with a subdirectory for each class, or the root of `labels`.
            labels: A label file that gives each photo's class.
            classes: Which level of nested directories names the class: "top" or "leaf".
                It is inferred by default.
            encoding: The text encoding of the label files, such as "cp932".
            path_column: The label files' column of file names. It is inferred by default.
            label_column: The label files' column of class names. It is inferred by default.
            check: Labelled photos for the regression check. A known class that they lack is
                scored on the model's held-out photos. A new model is evaluated on them.
            check_labels: A label file for `check`.
            max_drop: The largest accepted drop in the known classes' accuracy, in points.
            relabel: Whether a photo that was learned as another class takes its label in `photos`.
                By default it is skipped.
            method: The method of a new model. The default is "frozen".
            addons: The add-ons of a new model, such as ["exits"]. By default, "frozen" gets early
                exits if its backbone allows them, and other methods get no add-on.
            recipe: The recipe of a new model. The default is "pretrained".
            settings: Setting values by key, such as {"backbone": "resnet18.a1_in1k"}. An existing
                model accepts only changes that leave its architecture as it is.
            progress: Receives progress callbacks.

        Returns:
            What was learned and skipped, and the result of the regression check.

        Raises:
            UpdateRefused: If accuracy drops by more than `max_drop`. The model is unchanged.
            UserError: If an argument is invalid, or no photo is usable.
        """
        check_max_drop(max_drop)
        if relabel:
            self.store.require_version()
        settings = settings or {}
        plan = self._resolve_plan(method, addons, recipe, settings)
        learner = self._learner
        listing, *check_listings = list_sources(
            [PhotoSource(photos, labels), *make_check_source(check, check_labels)],
            classes,
            LabelFileOptions(encoding, path_column, label_column),
            learner.classes,
        )
        check_listing = check_listings[0] if check_listings else None
        with learner.acquire_write_lock():
            previous_version = learner.version
            previous_plan = learner.plan
            if not previous_version:
                plan = resolve_fit(plan, listing, self.store, settings)
            learner.set_plan(plan)
            try:
                result = learn_photos(
                    learner,
                    self.store,
                    listing,
                    check_listing,
                    max_drop,
                    progress or Progress(),
                    source_names=get_source_names(listing, photos),
                    relabel=relabel,
                )
            finally:
                if learner.version == previous_version:  # a later commit must not store `plan`
                    learner.set_plan(previous_plan)
        if not previous_version:
            warn_of_unused_head(learner)
        warn_about_update(result, plan, learner.state.is_cross_validated)
        return result

    def import_checkpoint(
        self,
        checkpoint: PathLike,
        photos: PathLike,
        *,
        backbone: str | None = None,
        class_names: PathLike | Sequence[str] | None = None,
        encoding: str | None = None,
        min_confidence: float = 0,
        method: str | None = None,
        addons: Sequence[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> ImportResult:
        """Create the model from a trained classifier's backbone, and photos that its head labels.

        Args:
            checkpoint: A safetensors file or PyTorch checkpoint of a timm or torchvision network
                with a linear head, or a directory that holds one.
            photos: A directory of unlabelled photos, which is searched recursively.
            backbone: The network's name in timm or torchvision. It is identified by default.
            class_names: The class of each output of the head: a list, or a text, CSV or JSON file.
                By default the names in the checkpoint, or else the outputs' indices.
            encoding: The text encoding of the file `class_names`.
            min_confidence: A photo is skipped if the probability of its label is below this.
            method: The model's method. The default is "frozen".
            addons: The model's add-ons.
            settings: Setting values by key, as for `learn`.
            progress: Receives progress callbacks.

        Returns:
            What was learned and skipped, and the classes that got no photo.

        Raises:
            UserError: If the model exists, an argument is invalid, or no photo is usable.
        """
        from everlearn.photos.importing import import_classifier  # importing timm takes seconds

        return import_classifier(
            self._learner.snapshot(),
            checkpoint,
            photos,
            backbone=backbone,
            class_names=class_names,
            encoding=encoding,
            min_confidence=min_confidence,
            settings=settings or {},
            make_plan=partial(self._resolve_plan, method, addons, None),
            progress=progress or Progress(),
        )

    def rebuild(
        self,
        photos: PathLike | Iterable[PathLike],
        *,
        backbone: str | nn.Module | ModuleBackbone,
        out: PathLike,
        check: PathLike | None = None,
        check_labels: PathLike | None = None,
        classes: str | None = None,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        method: str | None = None,
        addons: Sequence[str] | None = None,
        recipe: str | None = None,
        settings: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> RebuildResult:
        """Create a new model of this one's photos and current labels, on another backbone.

        Args:
            photos: Files and directories in which the learned photos are found by their content.
            backbone: The new model's backbone: a name, as for `learn`, or your own module.
            out: The new model's directory. This model is not changed.
            check: Labelled photos on which to compare the two models. By default each is scored
                by cross-validation, or on its held-out photos.
            check_labels: A label file for `check`.
            classes: Which level of nested directories in `check` names the class: "top" or "leaf".
            encoding: The text encoding of `check_labels`.
            path_column: The column of file names in `check_labels`.
            label_column: The column of class names in `check_labels`.
            method: The new model's method. The default is this model's.
            addons: The new model's add-ons. The default is this model's.
            recipe: The new model's recipe. The default is this model's.
            settings: Setting values by key. Others keep this model's values, unless the method or
                the recipe changes.
            progress: Receives progress callbacks.

        Returns:
            The photos and classes that were not found, and both models' accuracy and speed.

        Raises:
            UserError: If `out` holds a model, an argument is invalid, or no learned photo is found.
        """
        learner = self._get_snapshot()
        plan = make_rebuild_plan(learner, backbone, method, addons, recipe, settings or {})
        label_options = LabelFileOptions(encoding, path_column, label_column)
        check_listing = list_check_photos(
            check, check_labels, classes, label_options, learner.classes
        )
        return rebuild_model(
            learner, photos, plan, ModelStore(out), check_listing, progress or Progress()
        )

    def _resolve_plan(
        self,
        method: str | None,
        addons: Sequence[str] | None,
        recipe: str | None,
        settings: Mapping[str, Any],
    ) -> Plan:
        learner = self.learner
        if not learner.version:
            return make_photo_plan(
                method or "frozen", addons, recipe or "pretrained", settings, self._backbone
            )
        if settings.get("fit") == "auto":  # the first `learn` has resolved it
            settings = {**settings, "fit": learner.plan.settings.fit}
        return learner.revise_plan(settings, method, addons, recipe)

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        top: int = 3,
        compute: float | None = None,
        max_disagreement: float | None = None,
        csv: PathLike | None = None,
        report: PathLike | None = None,
        min_confidence: float | None = None,
        progress: Progress | None = None,
    ) -> list[PhotoPrediction | PredictionFailure]:
        """Classify photos.

        Args:
            images: One or a list of: photo files, directories to search recursively, encoded bytes,
                binary file objects, PIL images, and RGB arrays of any size.
            top: The number of ranked classes to return for each photo.
            compute: For a model with early exits, the budget of multiply-adds, as a fraction of
                the plain network's. By default no photo exits early.
            max_disagreement: Instead of `compute`: the percentage of photos whose label may differ
                from the full network's, at 95% confidence. See `calibrate`.
            csv: A CSV file to write the predictions to.
            report: An HTML file to write, on which the unknown and low-confidence photos are
                grouped by similarity and can be labelled.
            min_confidence: The report includes photos below this confidence. The default is 0.7.
            progress: Receives progress callbacks.

        Returns:
            One entry for each image, in order. That of an unreadable image has the key "error".

        Raises:
            UserError: If there is no model, an argument is invalid, or no image is readable.
        """
        learner = self._get_snapshot()
        named_images = list_images(images)
        inputs = [image.name for image in named_images]
        if csv is not None:
            check_photo_output(csv, ".csv", inputs)
        if report is not None:
            from everlearn.photos.triage import TriageReport

            triage = TriageReport(report, images, named_images, min_confidence, csv)
        elif min_confidence is not None:
            raise UserError("`min_confidence` has no effect without a report. Give `report` too.")
        threshold = choose_threshold(learner.state, learner.predictor(), compute, max_disagreement)
        results = predict_photos(learner, named_images, progress or Progress(), threshold, top)
        if csv is not None:
            content = format_predictions(results, learner.version)
            # The second check protects a file that was created or edited during the prediction.
            write_output(check_photo_output(csv, ".csv", inputs), content)
        if report is not None:
            triage.write_page(learner, self.store.path, results, progress or Progress())
        return results

    def embed(
        self, images: ImageInput | Iterable[ImageInput], *, progress: Progress | None = None
    ) -> np.ndarray:
        """Return the backbone's features of photos, as float32 unit vectors (image, width).

        There is one row for each entry that `predict` returns, in the same order. That of an
        unreadable image is NaN, with a warning.

        Args:
            images: As for `predict`.
            progress: Receives progress callbacks.

        Raises:
            UserError: If there is no model, or no image is readable.
        """
        return embed_photos(self._get_snapshot(), list_images(images), progress or Progress())

    def evaluate(
        self,
        photos: PathLike,
        *,
        labels: PathLike | None = None,
        classes: str | None = None,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        compute: float | None = None,
        report: PathLike | None = None,
        progress: Progress | None = None,
    ) -> EvaluationResult:
        """Measure accuracy on labelled photos. Training photos and unknown classes are skipped.

        Args:
            photos: A directory with a subdirectory for each class, or the root of `labels`.
            labels: A label file that gives each photo's class.
            classes: Which level of nested directories names the class: "top" or "leaf".
                It is inferred by default.
            encoding: The text encoding of the label file, such as "cp932".
            path_column: The label file's column of file names. It is inferred by default.
            label_column: The label file's column of class names. It is inferred by default.
            compute: For a model with early exits, the budget of multiply-adds, as in `predict`.
            report: An HTML file to write, with the confusion matrix and the most confident errors.
            progress: Receives progress callbacks.

        Returns:
            The accuracy, overall and by class.

        Raises:
            UserError: If there is no model, an argument is invalid, or no photo can be scored.
        """
        learner = self._get_snapshot()
        progress = progress or Progress()
        if report is not None:
            check_photo_output(report, ".html", [labels])
        (listing,) = list_sources(
            [PhotoSource(photos, labels)],
            classes,
            LabelFileOptions(encoding, path_column, label_column),
            learner.classes,
        )
        evaluation_set = EvaluationSet.create(learner, listing, progress)
        evaluation = evaluation_set.evaluate(learner.state, progress, compute)
        if report is not None:
            from everlearn.photos.report import render_evaluation_page

            model_name = self.store.path.resolve().name
            root = resolve_existing_path(photos)
            page = render_evaluation_page(evaluation, model_name, learner.version, root)
            write_output(check_photo_output(report, ".html", [labels]), page.encode())
        result = evaluation.to_dict(learner.version)
        warn_about_evaluation(result)
        return result

    def list_photos(self) -> list[LearnedPhoto]:
        """Return the record of each photo that the current version has learned, oldest first."""
        return list_learned_photos(self._get_snapshot().state)

    def audit(self, *, top: int | None = None) -> AuditResult:
        """Rank the learned photos by how much more they resemble another class than their own.

        Args:
            top: The number of photos to return, suspect or not. By default, those for which
                another class is over ten times as probable as their own.

        Raises:
            UserError: If there is no model, or it can cross-validate no photo.
        """
        if top is not None and top < 1:
            raise UserError(f"`top` is {top}. Give at least 1.")
        return audit_photos(self._get_snapshot(), top)

    def forget(
        self,
        photos: PathLike | Iterable[PathLike] = (),
        *,
        hashes: str | Iterable[str] = (),
        check: PathLike | None = None,
        check_labels: PathLike | None = None,
        classes: str | None = None,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        max_drop: float = MAX_DROP,
        progress: Progress | None = None,
    ) -> ForgetResult:
        """Remove learned photos, as a new version. Earlier versions hold them until pruned.

        Args:
            photos: One or more photo files, or directories to search recursively.
            hashes: The hashes of further photos, from `list_photos`. Their files need not exist.
            check: Labelled photos for the regression check, as in `learn`.
            check_labels: A label file for `check`.
            classes: Which level of nested directories in `check` names the class: "top" or "leaf".
            encoding: The text encoding of `check_labels`.
            path_column: The column of file names in `check_labels`.
            label_column: The column of class names in `check_labels`.
            max_drop: The largest accepted drop in the remaining classes' accuracy, in points.
            progress: Receives progress callbacks.

        Returns:
            What was removed, whether exactly, and the versions that still hold it.

        Raises:
            UpdateRefused: If accuracy drops by more than `max_drop`. The model is unchanged.
            UserError: If no version has learned any of the photos, or the model cannot remove one.
        """
        check_max_drop(max_drop)
        learner = self._get_trained_learner()
        paths = list_files_to_forget(photos)
        label_options = LabelFileOptions(encoding, path_column, label_column)
        check_listing = list_check_photos(
            check, check_labels, classes, label_options, learner.classes
        )
        with learner.acquire_write_lock():
            return forget_photos(
                learner,
                self.store,
                paths,
                [hashes] if isinstance(hashes, str) else list(hashes),
                check_listing,
                max_drop,
                progress or Progress(),
            )

    def rename(self, old: str, new: str) -> None:
        """Rename a class, as a new version.

        Args:
            old: The name of a known class.
            new: A name that no class has.
        """
        self._get_trained_learner().rename(normalize_unicode(old), normalize_unicode(new))

    def merge(self, names: Sequence[str], into: str) -> None:
        """Predict one name for several classes, as a new version.

        Args:
            names: The classes to merge.
            into: A new name, or a known class.
        """
        self._get_trained_learner().merge(normalize_class_names(names), normalize_unicode(into))

    def retire(self, names: Sequence[str]) -> None:
        """Remove classes, as a new version. Earlier versions keep them until they are pruned.

        Args:
            names: The classes to remove. At least one class must remain.
        """
        self._get_trained_learner().retire(normalize_class_names(names))

    def calibrate(
        self, photos: PathLike | Sequence[PathLike], *, progress: Progress | None = None
    ) -> CalibrationResult:
        """Choose early-exit thresholds from unlabelled photos, as a new version.

        `compute` and `max_disagreement` then hold for photos like these, until the next `learn`.

        Args:
            photos: Photo files, or directories to search recursively. At most 3,000 are used.
            progress: Receives progress callbacks.

        Raises:
            UserError: If the model has no early exits, or was trained on all readable photos.
        """
        return calibrate_exits(self._get_trained_learner(), photos, progress or Progress())

    def export(
        self,
        file: PathLike,
        *,
        int8: bool = False,
        compute: float | None = None,
        max_disagreement: float | None = None,
        calibration: PathLike | Sequence[PathLike] | None = None,
        all_outputs: bool = False,
        check: PathLike | None = None,
        check_labels: PathLike | None = None,
        classes: str | None = None,
        encoding: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        progress: Progress | None = None,
    ) -> ExportResult:
        """Write the current version as one ONNX file, after verifying it against torch.

        Args:
            file: The file to write.
            int8: Whether to quantize the backbone to 8 bits.
            compute: Sets the file's default exit threshold, as in `predict`.
            max_disagreement: Instead of `compute`, as in `predict`.
            calibration: Unlabelled photos, or directories of them, from which the 8-bit ranges and
                the exit thresholds are chosen. Without them, `check` gives the ranges.
            all_outputs: Whether to add the outputs "novelty", "exit", "compute" and "version" to
                "confidence" and "unknown". `compute` and `max_disagreement` imply it.
            check: Labelled photos on which to measure the accuracy of the file and of torch.
            check_labels: A label file for `check`.
            classes: Which level of nested directories in `check` names the class: "top" or "leaf".
            encoding: The text encoding of `check_labels`.
            path_column: The column of file names in `check_labels`.
            label_column: The column of class names in `check_labels`.
            progress: Receives progress callbacks.

        Returns:
            The size of the file, its speed, and its agreement with torch.

        Raises:
            UserError: If the network cannot be exported, or the file disagrees with torch.
                Nothing is written.
        """
        from everlearn.photos.export import ExportOptions, export_learner

        learner = self._get_snapshot()
        progress = progress or Progress()
        check_photo_output(file, ".onnx", [check_labels])
        label_options = LabelFileOptions(encoding, path_column, label_column)
        check_listing = list_check_photos(
            check, check_labels, classes, label_options, learner.classes
        )
        check_photos = []
        if check_listing is not None:
            evaluation_set = EvaluationSet.create(learner, check_listing, progress)
            warn_skipped(evaluation_set.skipped, CHECK_FILES)
            check_photos = evaluation_set.photos
        calibration_photos = []
        if calibration is not None:
            calibration_photos = list_unlabelled_photos(calibration, progress)
        options = ExportOptions(int8, compute, max_disagreement, all_outputs)
        exported = export_learner(learner, options, calibration_photos, check_photos, progress)
        output_path = check_photo_output(file, ".onnx", [check_labels])
        write_output(output_path, exported.content)
        return exported.to_dict(output_path, learner.version)

    def create_server(
        self,
        options: ServerOptions | None = None,
        *,
        compute: float | None = None,
        max_disagreement: float | None = None,
    ) -> Server:
        """Return an HTTP server that follows the directory's current version.

        The server is bound to its `url`. Its method `run` serves requests until `stop` is called
        or the process is interrupted.

        Args:
            options: The address and the limits.
            compute: For a model with early exits, the budget of multiply-adds, as in `predict`.
            max_disagreement: Instead of `compute`, as in `predict`.

        Raises:
            UserError: If the extra "serve" is missing, there is no model, or the address is in use.
        """
        check_serve_extra()
        from everlearn_runtime.serving.server import Server

        def load_model() -> ImageModel:
            learner = self._get_snapshot()
            predictor = learner.predictor()
            threshold = choose_threshold(learner.state, predictor, compute, max_disagreement)
            return create_image_model(predictor, learner.preprocess, learner.version, threshold)

        return Server(self.store.path / "model.json", load_model, options or ServerOptions())
