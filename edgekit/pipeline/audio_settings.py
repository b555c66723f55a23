"""Decides how sound files are cut into a model's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgekit.data.audio import common_rate
from edgekit.data.interfaces import given_inputs
from edgekit.errors import InputError
from edgekit.manifest import ANY_SIZE, Audio, Interface

RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")
"""A scalar input of such a name chooses among a model's networks, so it is held at one value."""
DEFAULT_RATE = 16_000
_MAX_RATE = 768_000
"""The highest that sound hardware has."""
_OPEN_WINDOW_SECONDS = 30
"""Where a model takes any length, longer files are cut into such parts. It is Whisper's window."""


def chosen_rate(given: int | None, sounds: Any, arrays: Mapping[str, np.ndarray]) -> int | None:
    """Return the user's rate, or else that of the sound files, or else the one among the arrays."""
    if given is not None and not 0 < given <= _MAX_RATE:
        raise InputError(f"--sample-rate is in hertz, from 1 to {_MAX_RATE:,}, not {given}")
    if given:
        return given
    if not sounds:
        return next((int(arrays[name].flat[0]) for name in RATE_INPUTS if name in arrays), None)
    rate = common_rate(sounds)
    if rate > DEFAULT_RATE:  # it is more likely the recorder's than the model's, and no check could tell
        raise InputError(
            f"{sounds} has sound of {rate} Hz, but most speech models take {DEFAULT_RATE}: "
            "give the model's rate with --sample-rate"
        )
    return rate


def audio_settings(
    interface: Interface, rate: int, hop: int | None, lengths: range | None, is_required: bool = True
) -> Audio | None:
    """`lengths` are those that the signal may have, if it is open. None is for a model that takes no waveform."""
    ports = given_inputs(interface)
    long_axes = [length for length in ports[0].sample_shape if length != 1]
    if len(ports) != 1 or len(long_axes) != 1 or not ports[0].dtype.startswith("float"):
        if not is_required:
            return None
        found = " and ".join(f"`{port.name}` {port.sample_shape}" for port in ports)
        raise InputError(f"sound files are for a model whose one input is a mono waveform, but this takes {found}")
    if long_axes[0] != ANY_SIZE:
        lengths = range(long_axes[0], long_axes[0] + 1)
    elif interface.state and is_required:
        raise InputError(
            f"give the samples that `{ports[0].name}` takes in one call, as in --input-shape {ports[0].name}=512"
        )
    lengths = lengths or range(1, _OPEN_WINDOW_SECONDS * rate + 1)
    if hop is not None and hop < 1:
        raise InputError(f"--hop is a number of samples, not {hop}")
    return Audio(rate=rate, window=lengths[-1], hop=hop or lengths[-1], min_window=lengths[0], window_step=lengths.step)
