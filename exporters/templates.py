"""Renders the source files that an export writes from Jinja templates."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2


def render(template: Path, values: Mapping[str, Any], **filters: Callable[[str], str]) -> str:
    """HTML is escaped. In other languages, users' text must go through one of the `filters`."""
    environment = jinja2.Environment(
        autoescape=template.name.endswith(".html.jinja"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(filters)
    return environment.from_string(template.read_text("utf-8")).render(values)


def c_comment(name: str) -> str:
    """Names come from the user's model, and must not be able to end a comment."""
    return "".join(character if character.isalnum() or character in " ._-:" else "_" for character in name)


def c_string(text: str) -> str:
    """Return a literal of the text's UTF-8, in ASCII. A question mark could start a trigraph."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(x) if 0x20 <= x < 0x7F and x not in b'"\\?' else f"\\{x:03o}" for x in encoded) + '"'


def c_type(dtype: str) -> str:
    return {"float32": "float", "bool": "uint8_t"}.get(dtype, f"{dtype}_t")
