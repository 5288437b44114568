"""Time everlearn's decoder against plain Pillow on 12-megapixel JPEG files.

    python benchmarks/decoding.py PHOTO

PHOTO is enlarged to 4032 x 3024 and given sensor-like noise. The baseline decodes at an eighth of
the size, rotates and resizes, as everlearn does, but ignores colour profiles. The two alternate,
and their CPU time is measured, so other load on the machine has little effect on the ratios.
"""

import argparse
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from everlearn_runtime.decoding.decode import Preprocess, read_photo

PHOTO_SIZE = (4032, 3024)
SIDE = 224
CROP = 0.875
Decoder = Callable[[Path], object]


def create_wide_gamut_profile() -> bytes:
    """Return an ICC profile that is not sRGB, so that applying it cannot be skipped."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    offset = int.from_bytes(profile.partition(b"rXYZ")[2][:4])
    profile[offset + 8 : offset + 20] = struct.pack(">3i", 33759, 15807, -69)  # Display P3's red
    return bytes(profile)


def write_photos(source: Path, output_directory: Path) -> list[Path]:
    """Write the enlarged `source` with each kind of metadata, and return the paths."""
    pixels = np.asarray(Image.open(source).convert("RGB").resize(PHOTO_SIZE))
    noise = np.random.default_rng(0).integers(-6, 7, (*pixels.shape[:2], 1), np.int16)
    image = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = create_wide_gamut_profile()
    options_by_name = {
        "no-metadata": {},
        "profile": {"icc_profile": profile},
        "profile-and-rotation": {"icc_profile": profile, "exif": exif},
    }
    paths = []
    for name, options in options_by_name.items():
        paths.append(output_directory / f"{name}.jpg")
        image.save(paths[-1], quality=90, **options)
    return paths


def decode_with_pillow(path: Path) -> Image.Image:
    with Image.open(path) as image:
        image.draft(None, (round(SIDE / CROP),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return ImageOps.fit(image, (SIDE, SIDE), bleed=(1 - CROP) / 2)


def decode_with_everlearn(path: Path) -> Image.Image:
    return read_photo(path, Preprocess((SIDE, SIDE), CROP))


def measure_milliseconds(decoders: Sequence[Decoder], path: Path, repeat_count: int) -> list[float]:
    """Return the median CPU time that each of `decoders` takes for `path`."""
    samples: list[list[float]] = [[] for _ in decoders]
    for _ in range(repeat_count):
        for decoder, durations in zip(decoders, samples, strict=True):
            start = time.process_time()
            decoder(path)
            durations.append(1000 * (time.process_time() - start))
    return [statistics.median(durations) for durations in samples]


def main(baseline: Decoder = decode_with_pillow) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--repeats", type=int, default=40)
    arguments = parser.parse_args()
    print("| File | MB | Baseline, ms | everlearn, ms | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for path in write_photos(arguments.photo, Path(directory)):
            decoders = (baseline, decode_with_everlearn)
            baseline_ms, everlearn_ms = measure_milliseconds(decoders, path, arguments.repeats)
            print(
                f"| {path.stem} | {path.stat().st_size / 1e6:.1f} | {baseline_ms:.1f} "
                f"| {everlearn_ms:.1f} | {everlearn_ms / baseline_ms:.2f} |"
            )


if __name__ == "__main__":
    main()
