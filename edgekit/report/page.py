"""`report.html`: one file, with no script and nothing to fetch."""

import base64
import functools
import io
from pathlib import Path

import jinja2
from PIL import Image, ImageOps

from edgekit.report import charts, microcontroller, tables
from edgekit.report.verdict import verdict_of
from edgekit.results.report import Report

_THUMBNAIL_SIZE = (200, 150)


def render_page(report: Report) -> str:
    views = {"tables": tables, "charts": charts, "microcontroller": microcontroller}
    page = template("page.html.jinja")
    return page.render(report=report, verdict=verdict_of(report), thumbnail=functools.cache(_thumbnail), **views)


def template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(name)


def _thumbnail(sample: str) -> str | None:
    """Return a data URL, or None for a sample that is not an image file."""
    if sample.isdecimal():
        return None
    try:
        with Image.open(sample) as image:
            image.draft("RGB", _THUMBNAIL_SIZE)
            small = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), _THUMBNAIL_SIZE)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    small.info.clear()  # a photo's comment may say more than its owner means to share
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
