"""From an image file to a model's input.

This text is also part of every exported `run.py`, so it imports nothing of edgekit's.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
COLOUR_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
        with Image.open(path, formats=IMAGE_FORMATS) as stored:
            check_pixel_count(*stored.size)
            image = ImageOps.exif_transpose(stored)
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        return Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    return image


def fit_image(
    image: Image.Image, size: Sequence[int], resize: int | None, interpolation: str, channels: int
) -> np.ndarray:
    """uint8 pixels of shape (channels, *size): scaled to `resize` on the short side and cropped, or stretched."""
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(COLOUR_MODES[channels])
    height, width = size
    scaled = (width, height)
    if resize is not None:
        short = min(image.size)
        scaled = (max(width, resize * image.width // short), max(height, resize * image.height // short))
        check_pixel_count(*scaled)
    image = image.resize(scaled, Image.Resampling[interpolation.upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return np.atleast_3d(np.asarray(image.crop((left, top, left + width, top + height)))).transpose(2, 0, 1)


def normalize_pixels(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    values = np.ascontiguousarray(pixels, np.float32) / np.float32(255)
    values -= np.array(mean, np.float32)[:, None, None]
    values /= np.array(std, np.float32)[:, None, None]
    return values
