"""What `predict` returns, which is also its `--json` output."""

from typing import TypedDict, final


class RankedClass(TypedDict):
    """One candidate class for a photo.

    Attributes:
        label: The class name.
        confidence: Its probability, from 0 to 1.
    """

    label: str
    confidence: float


@final
class PhotoPrediction(TypedDict):
    """The prediction for one readable photo.

    Attributes:
        path: The photo's path, or "<image INDEX>" for an image in memory without a file name.
        label: The most probable class.
        confidence: The probability of `label`, from 0 to 1.
        unknown: Whether the photo is flagged as belonging to none of the classes.
        novelty: The score behind `unknown`, which is true above 0. None without calibration.
        compute: The multiply-adds used, as a fraction of one pass of the plain network.
            None only from an ONNX file that an earlier release exported.
        top: The most probable classes, in descending order of confidence.
        version: The model version that made the prediction. None where `compute` is.
    """

    path: str
    label: str
    confidence: float
    unknown: bool
    novelty: float | None
    compute: float | None
    top: list[RankedClass]
    version: int | None


@final
class PredictionFailure(TypedDict):
    """Takes the place of a `PhotoPrediction` for a file that cannot be read.

    Attributes:
        path: As in `PhotoPrediction`.
        error: Why it cannot be read.
    """

    path: str
    error: str
