"""The unknown and low-confidence photos of a prediction, as one self-contained HTML page."""

import base64
import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from everlearn.callbacks import Progress
from everlearn.data.encoded import get_decode_thread_count
from everlearn.data.io.codec import encode_image
from everlearn.data.listing.directories import resolve_existing_path
from everlearn.errors import UserError
from everlearn.learner.learner import Learner
from everlearn.photos.embedding import embed_images
from everlearn.photos.grouping import group_embeddings
from everlearn.photos.output_kinds import check_photo_output
from everlearn.photos.results import PhotoPrediction, PredictionFailure
from everlearn.storage import PathLike
from everlearn.storage.output_files import write_output
from everlearn.templates import compute_script_hash, render_template
from everlearn.text import format_count
from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.inputs import NamedImage, decode_in_chunks

MAX_PHOTOS = 5000  # about 40 MB of thumbnails
_MIN_CONFIDENCE = 0.7
_LABEL_FILENAME = "triage-labels.json"  # JSON needs no escapes against spreadsheets
_NEAREST_CLASS_COUNT = 3
_THUMBNAIL_PREPROCESS = Preprocess((144, 144), fit="pad")
_THUMBNAIL_QUALITY = 60


class _Photo(NamedTuple):
    name: str  # of a file, its path from the directory to give to `learn`
    is_file: bool
    prediction: PhotoPrediction
    thumbnail: str


class _Group(NamedTuple):
    photos: list[_Photo]
    nearest_classes: list[str]


class TriageReport:
    """The `report` of `PhotoModel.predict`. Creating it checks the arguments, before any work.

    Args:
        path: The HTML file to write.
        inputs: The argument `images` of `predict`.
        images: The images that it holds.
        min_confidence: Photos below this confidence are shown. None selects the default.
        csv: The other output file of `predict`, if there is one.
    """

    def __init__(
        self,
        path: PathLike,
        inputs: object,
        images: Sequence[NamedImage],
        min_confidence: float | None,
        csv: PathLike | None,
    ) -> None:
        self._path = path
        self._images = images
        self._min_confidence = _MIN_CONFIDENCE if min_confidence is None else min_confidence
        if not 0 <= self._min_confidence <= 1:
            raise UserError(f"`min_confidence` is {min_confidence}. Give a fraction from 0 to 1.")
        output_path = self._check_path()
        if csv is not None and Path(csv).expanduser().resolve() == output_path.resolve():
            raise UserError(f"`csv` and `report` are both {path}. Give two files.")
        items = inputs if isinstance(inputs, list | tuple) else [inputs]
        self._root = _find_common_directory([*items, *(image.source for image in images)])

    def _check_path(self) -> Path:
        return check_photo_output(self._path, "triage.html", (name for name, _ in self._images))

    def write_page(
        self,
        learner: Learner,
        model_directory: Path,
        results: Sequence[PhotoPrediction | PredictionFailure],
        progress: Progress,
    ) -> None:
        """Write the page.

        Args:
            learner: The model that made the predictions.
            model_directory: Its directory, for the title and the `learn` command.
            results: The result for each image.
            progress: Receives the stages "embed" and "thumbnails".
        """
        predicted = [
            (image, result)
            for image, result in zip(self._images, results, strict=True)
            if "error" not in result
        ]
        flagged = [
            (image, prediction)
            for image, prediction in predicted
            if prediction["unknown"] or prediction["confidence"] < self._min_confidence
        ]
        flagged.sort(key=lambda pair: (not pair[1]["unknown"], pair[1]["confidence"]))
        shown = flagged[:MAX_PHOTOS]
        groups = _group_photos(learner, shown, self._root, progress)

        notices = []
        if len(shown) < len(flagged):
            notices.append(
                f"The report is limited to the {MAX_PHOTOS:,} least confident of {len(flagged):,} "
                "photos. Learn those and predict again, or give the photos in parts."
            )
            warnings.warn(notices[-1], stacklevel=3)
        if learner.state.serving.calibration is None:
            notices.append("The model is not calibrated, so no photo is flagged as unknown.")
        unreadable_count = len(results) - len(predicted)
        unreadable_count += len(shown) - sum(len(group.photos) for group in groups)
        if unreadable_count:
            notices.append(f"{format_count(unreadable_count, 'file')} could not be read.")

        arguments = [_format_argument(model_directory), _format_argument(self._root)]
        page = render_template(
            "triage.html",
            title=f"Triage for {model_directory.resolve().name}, version {learner.version}",
            script_hash=compute_script_hash("triage.js"),
            predicted_count=len(predicted),
            flagged_count=len(flagged),
            unknown_count=sum(prediction["unknown"] for _, prediction in flagged),
            min_confidence=self._min_confidence,
            warnings=notices,
            command=shlex.join(["everlearn", "learn", *arguments, "--labels", _LABEL_FILENAME]),
            label_filename=_LABEL_FILENAME,
            classes=sorted(learner.classes),
            groups=groups,
        )
        write_output(self._check_path(), page.encode())


def _find_common_directory(inputs: Iterable[object]) -> Path:
    """Return the deepest directory that contains every path in `inputs`, as an absolute path."""
    directories = set()
    for item in inputs:
        if isinstance(item, str | os.PathLike):
            path = _make_absolute(resolve_existing_path(item))
            directories.add(path if path.is_dir() else path.parent)
    if len({directory.anchor for directory in directories}) > 1:
        raise UserError("The photos are on several drives. Write one `report` for each drive.")
    return Path(os.path.commonpath(directories or [Path.cwd()]))


def _group_photos(
    learner: Learner,
    shown: Sequence[tuple[NamedImage, PhotoPrediction]],
    root: Path,
    progress: Progress,
) -> list[_Group]:
    """Group the images in `shown`, except any that have become unreadable since the prediction."""
    images = [image for image, _ in shown]
    embeddings, failures = embed_images(learner, images, progress)
    on_progress = partial(progress.stage_advanced, "thumbnails")
    chunks = decode_in_chunks(images, _THUMBNAIL_PREPROCESS, get_decode_thread_count(), on_progress)
    photos = []
    rows = []
    for row, pixels in enumerate(chain.from_iterable(chunks)):
        if row in failures or isinstance(pixels, str):
            continue
        (name, source), prediction = shown[row]
        if isinstance(source, Path):
            name = _make_absolute(source).relative_to(root).as_posix()
        thumbnail = base64.b64encode(encode_image(Image.fromarray(pixels), _THUMBNAIL_QUALITY))
        photos.append(_Photo(name, isinstance(source, Path), prediction, thumbnail.decode()))
        rows.append(row)

    groups = []
    for indices in group_embeddings(embeddings[rows]):
        members = [photos[index] for index in indices]
        groups.append(_Group(members, _rank_nearest_classes(members)))
    return groups


def _rank_nearest_classes(photos: Iterable[_Photo]) -> list[str]:
    """Rank by the sum of reciprocal ranks, since an unknown photo's confidences are all near 0."""
    scores: dict[str, float] = defaultdict(float)
    for photo in photos:
        for rank, entry in enumerate(photo.prediction["top"], 1):
            scores[entry["label"]] += 1 / rank
    return sorted(scores, key=lambda name: -scores[name])[:_NEAREST_CLASS_COUNT]


def _make_absolute(path: Path) -> Path:
    """Return `path` without "..", and with its symbolic links, as a directory walk gives it."""
    return Path(os.path.normpath(path.absolute()))


def _format_argument(path: Path) -> str:
    """Return the absolute `path` as a command's argument, relative to the working directory."""
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith("-") else relative
