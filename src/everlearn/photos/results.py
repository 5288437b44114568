"""What the methods of `PhotoModel` return. Each result is also its command's `--json` output."""

from typing import TypedDict

from everlearn_runtime.results import PhotoPrediction as PhotoPrediction
from everlearn_runtime.results import PredictionFailure as PredictionFailure
from everlearn_runtime.results import RankedClass as RankedClass


class SkippedEntry(TypedDict):
    """A file or directory that was not used.

    Attributes:
        path: Its path.
        reason: Why it was skipped.
    """

    path: str
    reason: str


class LearnedPhoto(TypedDict):
    """The record of one learned photo. `PhotoModel.list_photos` returns a list of them.

    Attributes:
        hash: The first 16 hexadecimal digits of the file's SHA-256.
        source: Its path, relative to the directory that was learned. None if it was not recorded.
        label: The current name of its class.
        version: The model version that learned it. None if it was not recorded.
    """

    hash: str
    source: str | None
    label: str
    version: int | None


class SuspectPhoto(LearnedPhoto):
    """A learned photo, scored by heads that were solved without it and its near-duplicates.

    Attributes:
        looks_like: The class, other than `label`, that it resembles most.
        score: The natural logarithm of the odds of `looks_like` against `label`.
    """

    looks_like: str
    score: float


class ClassAccuracy(TypedDict):
    """The score of one class.

    Attributes:
        accuracy: Top-1 accuracy in percent. None if `images` is 0.
        images: The number of photos scored.
    """

    accuracy: float | None
    images: int


class EvaluationResult(TypedDict):
    """The result of `PhotoModel.evaluate`.

    Attributes:
        version: The model version that was scored.
        accuracy: Top-1 accuracy over all scored photos, in percent.
        images: The number of photos scored.
        classes: The score of each of the model's classes, by name.
        confidence: The mean confidence of the predictions, from 0 to 1.
        unknown: The number of photos flagged as unknown.
        compute: The mean multiply-adds, as a fraction of one pass of the plain network.
        photos_per_second: The throughput, including decoding.
        skipped: The files that were not scored, such as training photos and unknown classes.
    """

    version: int
    accuracy: float
    images: int
    classes: dict[str, ClassAccuracy]
    confidence: float
    unknown: int
    compute: float
    photos_per_second: float
    skipped: list[SkippedEntry]


class AccuracyChange(TypedDict):
    """Accuracy on the same photos before and after an update.

    Attributes:
        before: The accuracy before the update, in percent. None if `images` is 0.
        after: The accuracy after the update, in percent. None if `images` is 0.
        images: The number of photos scored.
    """

    before: float | None
    after: float | None
    images: int


class ClassChange(AccuracyChange):
    """The effect of an update on one known class.

    Attributes:
        taken_by: For each other class, how many more of these photos it is predicted for than
            before, in descending order.
    """

    taken_by: dict[str, int]


class RegressionResult(AccuracyChange):
    """The effect of an update on the classes that the model knew. `UpdateRefused.change` is one.

    Attributes:
        before: The overall accuracy before the update, in percent. None if `images` is 0.
        after: The overall accuracy after the update, in percent. None if `images` is 0.
        images: The number of photos scored.
        measure: A description of those photos. None if there are none.
        classes: The change for each known class, by name.
    """

    measure: str | None
    classes: dict[str, ClassChange]


class ClassEstimate(ClassAccuracy):
    """The accuracy of one new class on its held-out photos.

    Attributes:
        taken_by: For each other class, how many of these photos it is predicted for, in
            descending order.
    """

    taken_by: dict[str, int]


class AccuracyEstimate(TypedDict):
    """The accuracy of an update's new classes, among all classes, on their held-out photos.

    Attributes:
        measure: A description of those photos.
        accuracy: Top-1 accuracy over all of them, in percent.
        images: Their number.
        classes: The score of each new class, by name.
    """

    measure: str
    accuracy: float
    images: int
    classes: dict[str, ClassEstimate]


class LearnResult(TypedDict):
    """The result of `PhotoModel.learn`.

    Attributes:
        version: The current version. It is unchanged if `learned` is empty.
        learned: The number of photos learned, by class name.
        new: The classes that were added.
        revived: Those of `new` that had been retired.
        relabelled: How many of the photos in `learned` had another label before.
        retired: The classes that lost their last photo to `relabel`.
        estimate: The accuracy of the new classes. None if they have no held-out photo.
        suspects: Up to five photos of this update that are probably mislabelled, worst first.
        fit: How a photo is fitted to the input size: "crop", "pad" or "squash".
        gate: The regression check. None for a new model, or if nothing was learned.
        check: A new model's evaluation on the `check` photos. Otherwise None.
        photos_per_second: Prediction throughput on one batch. None if nothing was learned.
        calibrated: Whether confidences are calibrated and photos can be flagged as unknown.
        skipped: The files that were not learned.
        bytes: The size of the model directory.
    """

    version: int
    learned: dict[str, int]
    new: list[str]
    revived: list[str]
    relabelled: int
    retired: list[str]
    estimate: AccuracyEstimate | None
    suspects: list[SuspectPhoto]
    fit: str
    gate: RegressionResult | None
    check: EvaluationResult | None
    photos_per_second: float | None
    calibrated: bool
    skipped: list[SkippedEntry]
    bytes: int


class ExportResult(TypedDict):
    """The result of `PhotoModel.export`.

    Attributes:
        file: The path of the ONNX file.
        version: The model version that was exported.
        bytes: The size of the file.
        measure: A description of the images on which the file was compared with torch.
        images: The number of those images.
        agreement: The percentage of them for which the file predicts the class that torch does
            without early exits.
        accuracy: The file's accuracy on the `check` photos, in percent. None without them.
        torch_accuracy: torch's accuracy on the same photos. None without them.
        photos_per_second: The file's throughput on the compared images, without decoding.
        torch_photos_per_second: torch's throughput on them, with as many threads.
        compute: The file's mean multiply-adds on them, as a fraction of the plain network's.
        threshold: The file's default exit threshold. None if by default no photo exits early.
        int8_calibration: A description of the images that gave the 8-bit ranges. None for float.
    """

    file: str
    version: int
    bytes: int
    measure: str
    images: int
    agreement: float
    accuracy: float | None
    torch_accuracy: float | None
    photos_per_second: float
    torch_photos_per_second: float
    compute: float
    threshold: float | None
    int8_calibration: str | None


class CalibrationResult(TypedDict):
    """The result of `PhotoModel.calibrate`.

    Attributes:
        version: The new version.
        images: The number of photos from which exit thresholds are now chosen.
        training_photos: The number of photos left out because the model was trained on them.
    """

    version: int
    images: int
    training_photos: int


class ImportResult(LearnResult):
    """The result of `PhotoModel.import_checkpoint`.

    Attributes:
        backbone: The checkpoint's architecture, as a value of the setting `backbone`.
        missing: The checkpoint's classes that got no photo. The model does not have them.
        confidence: The mean probability of the labels that the checkpoint's head gave, from 0 to 1.
    """

    backbone: str
    missing: list[str]
    confidence: float


class ModelScore(TypedDict):
    """One of the two models that `PhotoModel.rebuild` compares.

    Attributes:
        backbone: The name of its backbone.
        measure: A description of the photos scored. None if there are none.
        accuracy: Top-1 accuracy in percent. None if `images` is 0.
        images: The number of photos scored.
        classes: The score of each of the old model's classes, by name.
        photos_per_second: Prediction throughput on one batch.
    """

    backbone: str
    measure: str | None
    accuracy: float | None
    images: int
    classes: dict[str, ClassAccuracy]
    photos_per_second: float


class RebuildResult(TypedDict):
    """The result of `PhotoModel.rebuild`.

    Attributes:
        out: The new model's directory.
        learned: The number of photos learned, by class name.
        missing: The old model's photos that were not found, or cannot be read.
        lost_classes: The old model's classes of which no photo was found.
        unused: The number of given photos that the old model has not learned, or has removed.
        old: The old model's score.
        new: The new model's score.
    """

    out: str
    learned: dict[str, int]
    missing: list[LearnedPhoto]
    lost_classes: list[str]
    unused: int
    old: ModelScore
    new: ModelScore
