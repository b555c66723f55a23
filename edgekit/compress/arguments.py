"""Checks of the arguments that several compression methods take."""

from typing import Any

from edgekit.errors import InputError


def check_share(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise InputError(f"{name} is a share, from 0 to below 1, not {value}")


def check_progress(progress: float) -> None:
    if not 0 < progress <= 1:
        raise InputError(f"progress is a part of the way, from above 0 to 1, not {progress}")


def uses_second_order(score: str | None, data: Any) -> bool:
    """Check the `score` argument, and return whether it means second-order scores. They are the default with data."""
    if score not in (None, "magnitude", "second-order"):
        raise InputError(f"the score is magnitude or second-order, not {score!r}")
    if score == "second-order" and data is None:
        raise InputError("the second-order score needs data")
    return data is not None and score != "magnitude"
