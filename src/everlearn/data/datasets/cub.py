"""CUB-200-2011 in the layout of its official archive."""

from pathlib import Path, PurePosixPath

from everlearn.data.datasets.imagenet import LabeledPaths
from everlearn.data.listing.text_files import read_text_file
from everlearn.errors import UserError

_DIRECTORY_NAME = "CUB_200_2011"
_PATHS_FILENAME = "images.txt"
_SPLIT_FILENAME = "train_test_split.txt"
_REMEDY = "Unpack CUB_200_2011.tgz again."


def find_cub(path: Path) -> Path | None:
    """Return the root of CUB-200-2011, at `path` or inside it, or None."""
    for candidate in (path, path / _DIRECTORY_NAME):
        if (candidate / _SPLIT_FILENAME).is_file() and (candidate / "images").is_dir():
            return candidate
    return None


def list_cub_splits(root: Path) -> tuple[LabeledPaths, LabeledPaths]:
    """Return the path and class name of each official training image, and of each test image."""
    flags = _read_column(root / _SPLIT_FILENAME)
    splits: dict[str, LabeledPaths] = {"1": [], "0": []}
    names = _read_column(root / _PATHS_FILENAME)
    for image_id in flags.keys() - names.keys():
        raise UserError(f"{root / _PATHS_FILENAME} lacks the image {image_id}. {_REMEDY}")
    for image_id, name in names.items():
        if flags.get(image_id) not in splits:
            raise UserError(
                f"{root / _SPLIT_FILENAME} has neither 0 nor 1 for the image {image_id}. {_REMEDY}"
            )
        parts = PurePosixPath(name).parts
        path = root.joinpath("images", *parts)
        if len(parts) != 2 or parts[0] in ("..", "/") or not path.is_file():
            raise UserError(
                f"{root / _PATHS_FILENAME} lists {name!r}, which is not a file in a class "
                f"directory of {root / 'images'}. {_REMEDY}"
            )
        splits[flags[image_id]].append((path, parts[0]))
    return splits["1"], splits["0"]


def _read_column(path: Path) -> dict[str, str]:
    """Return the rest of each line of `path` by its first word, the image's id."""
    if not path.is_file():
        raise UserError(f"{path} is missing. {_REMEDY}")
    values = {}
    for number, line in enumerate(read_text_file(path, None).text.splitlines(), 1):
        cells = line.strip().split(maxsplit=1)
        if not cells:
            continue
        if len(cells) == 1 or cells[0] in values:
            raise UserError(f"Line {number} of {path} is not a new id and a value. {_REMEDY}")
        values[cells[0]] = cells[1]
    return values
