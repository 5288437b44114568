"""An evaluation as one self-contained HTML page."""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from everlearn.data.io.codec import encode_image
from everlearn.photos.evaluation import Evaluation
from everlearn.templates import render_template
from everlearn_runtime.decoding.decode import Preprocess, read_photo
from everlearn_runtime.decoding.image_file import UnreadableImageError

_MAX_MATRIX_CLASSES = 100
_MAX_THUMBNAILS = 48
_MAX_SKIPPED_FILES = 200
_THUMBNAIL_PREPROCESS = Preprocess((176, 176))
_THUMBNAIL_QUALITY = 75


def render_evaluation_page(
    evaluation: Evaluation, model_name: str, version: int, root: Path
) -> str:
    """Return the HTML page of `evaluation`.

    Args:
        evaluation: The predictions to show.
        model_name: The model's name, for the title.
        version: The model version that was evaluated.
        root: Paths are shown relative to this directory, so that the page has no absolute path.
    """
    summary = evaluation.to_dict(version)
    confusions = evaluation.count_confusions()
    errors = Counter({pair: count for pair, count in confusions.items() if pair[0] != pair[1]})
    top_confusions: dict[str, tuple[str, int]] = {}
    for (true_label, predicted_label), count in errors.most_common():
        top_confusions.setdefault(true_label, (predicted_label, count))
    misclassified = [photo for photo in evaluation.scored_photos if not photo.is_correct]
    misclassified.sort(key=lambda photo: -photo.prediction.confidence)
    matrix_classes = _select_matrix_classes(evaluation.classes, errors)
    index_by_class = {name: index for index, name in enumerate(matrix_classes)}

    def get_sort_key(name: str) -> float:
        accuracy = summary["classes"][name]["accuracy"]
        return math.inf if accuracy is None else accuracy

    return render_template(
        "evaluation.html",
        title=f"Evaluation of {model_name}, version {version}",
        summary=summary,
        sorted_classes=sorted(evaluation.classes, key=get_sort_key),
        top_confusions=top_confusions,
        error_count=len(misclassified),
        thumbnails=[
            (photo, photo.path.relative_to(root), _encode_thumbnail(photo.path))
            for photo in misclassified[:_MAX_THUMBNAILS]
        ],
        matrix_classes=matrix_classes,
        cells=[
            (index_by_class[true_label], index_by_class[predicted_label], count)
            for (true_label, predicted_label), count in confusions.items()
            if true_label in index_by_class and predicted_label in index_by_class
        ],
        skipped=[
            (path.relative_to(root), reason.replace(f"{root}/", ""))
            for path, reason in evaluation.skipped[:_MAX_SKIPPED_FILES]
        ],
    )


def _select_matrix_classes(classes: Sequence[str], errors: Counter[tuple[str, str]]) -> list[str]:
    """Return all `classes` if they fit, or else those in the most frequent `errors`."""
    confused_classes = [name for pair, _ in errors.most_common() for name in pair]
    by_priority = list(dict.fromkeys([*confused_classes, *classes]))
    return sorted(by_priority[:_MAX_MATRIX_CLASSES])


def _encode_thumbnail(path: Path) -> str:
    """Return a base64 JPEG, or "" if the file was deleted or changed after it was scored."""
    try:
        image = read_photo(path, _THUMBNAIL_PREPROCESS)
    except UnreadableImageError:
        return ""
    return base64.b64encode(encode_image(image, _THUMBNAIL_QUALITY)).decode()
