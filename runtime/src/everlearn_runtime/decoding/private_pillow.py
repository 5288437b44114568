"""A second instance of Pillow's Python modules, with everlearn's own limits.

Pillow keeps its pixel limit and its tolerance of truncated files in module globals, which each
format plugin reads while it decodes. Setting them, even briefly, would change them for every
thread of the host program, and inheriting them would let the host change which files are read.
So the installed package is imported again under another name. The C extensions are shared.

Images made by these modules are not instances of `PIL.Image.Image`: see `to_public_image`.
"""

import importlib.util
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING

import PIL.Image

__all__ = [
    "MAX_PIXELS",
    "Image",
    "ImageCms",
    "ImageFile",
    "ImageOps",
    "JpegImagePlugin",
    "TiffImagePlugin",
    "check_pixel_limit",
    "to_private_image",
    "to_public_image",
]

MAX_PIXELS = 256_000_000
_PACKAGE_NAME = "_everlearn_pillow"
_C_EXTENSIONS = ("_imaging", "_imagingcms", "_avif", "_webp")
_PLUGINS = ("Avif", "Bmp", "Gif", "Jpeg", "Png", "Ppm", "Tiff", "WebP")


def _import_private_package() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE_NAME, PIL.__file__)
    assert spec is not None
    assert spec.loader is not None
    package = importlib.util.module_from_spec(spec)
    sys.modules[_PACKAGE_NAME] = package
    spec.loader.exec_module(package)
    for name in _C_EXTENSIONS:
        if importlib.util.find_spec(f"PIL.{name}"):
            sys.modules[f"{_PACKAGE_NAME}.{name}"] = import_module(f"PIL.{name}")
    for name in _PLUGINS:
        plugin = import_module(f"{_PACKAGE_NAME}.{name}ImagePlugin")
        # Their warnings about metadata name no file, and the host's filters may make them errors.
        vars(plugin)["warnings"] = SimpleNamespace(warn=lambda *args, **kwargs: None)


if TYPE_CHECKING:
    from PIL import Image, ImageCms, ImageFile, ImageOps, JpegImagePlugin, TiffImagePlugin
else:
    _import_private_package()
    from _everlearn_pillow import (
        Image,
        ImageCms,
        ImageFile,
        ImageOps,
        JpegImagePlugin,
        TiffImagePlugin,
    )


def check_pixel_limit(size: tuple[int, int], *, error_only: bool = False) -> None:
    """Raise `DecompressionBombError` if `size` is over `MAX_PIXELS`.

    This replaces Pillow's check, which also warns at half its limit unless `error_only` is set.
    """
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


Image._decompression_bomb_check = check_pixel_limit
Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # the AVIF plugin decodes up to half this value


def to_public_image(image: Image.Image) -> PIL.Image.Image:
    """Return the pixels of `image` as a `PIL.Image.Image` without metadata."""
    return PIL.Image.frombytes(image.mode, image.size, image.tobytes())


def to_private_image(image: PIL.Image.Image) -> Image.Image:
    """Return a copy of `image`, with its palette and metadata, as an image of these modules."""
    private_image = Image.frombytes(image.mode, image.size, image.tobytes())
    if image.mode in ("P", "PA") and image.palette:
        private_image.putpalette(image.getpalette(None) or [], image.palette.mode)
    private_image.info.update(image.info)
    return private_image
