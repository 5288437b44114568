"""What `PhotoModel.forget` and `audit` return, which is also their `--json` output."""

from typing import TypedDict

from everlearn.photos.results import LearnedPhoto, RegressionResult, SkippedEntry, SuspectPhoto


class ForgetResult(TypedDict):
    """The result of `PhotoModel.forget`.

    Attributes:
        version: The current version. It is unchanged if it had none of the photos.
        forgotten: The records of the photos that were removed.
        retired: The classes that lost their last photo.
        erased_images: The number of stored images that were dropped.
        exact: Whether the model equals one that never learned the photos. If not, its weights
            learned from them.
        held_by: The other versions that hold one of the photos until they are pruned. It includes
            any version that is too damaged to tell.
        gate: The regression check. None if nothing was forgotten.
        skipped: The files and hashes that the version had not learned, or that are unreadable.
    """

    version: int
    forgotten: list[LearnedPhoto]
    retired: list[str]
    erased_images: int
    exact: bool
    held_by: list[int]
    gate: RegressionResult | None
    skipped: list[SkippedEntry]


class AuditResult(TypedDict):
    """The result of `PhotoModel.audit`.

    Attributes:
        version: The model version that was audited.
        images: The number of photos that were scored.
        unscored: The number of other photos: those that are alone in their class, or whose
            feature vector an earlier release did not keep.
        suspects: The photos that are probably mislabelled, the most probable first.
    """

    version: int
    images: int
    unscored: int
    suspects: list[SuspectPhoto]
