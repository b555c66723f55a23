"""Arrays and tensors, alone or in a tuple or dict: which are inputs, which labels, and which images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from edgekit.data.dataset import Column, IndexedData
from edgekit.data.decode import COLOUR_MODES
from edgekit.data.disk import DiskArray
from edgekit.data.labels import Classes, Labels, check_indices, class_count, known_names, label_by_name
from edgekit.data.preprocessing import Preprocessing
from edgekit.errors import InputError

LABEL_KEYS = ("y", "label", "labels", "target", "targets")

Inputs = int | Sequence[str] | None
"""What is known of the model's inputs: their names in order, only their number, or nothing."""


class PixelArray:
    """A column of uint8 images (NHW, NHWC or NCHW) as NCHW. Images that already have the right shape stay whole."""

    dtype = np.dtype(np.uint8)

    def __init__(self, stored: Column, preprocessing: Preprocessing | None) -> None:
        count, *sample = stored.shape
        self._stored = stored
        self._channels_last = len(sample) == 3 and sample[0] not in COLOUR_MODES
        if len(sample) == 2:
            sample = [1, *sample]
        self._sample = (sample[2], sample[0], sample[1]) if self._channels_last else tuple(sample)
        self.preprocessing = preprocessing or Preprocessing.unit_range(*self._sample)
        self.shape = (count, *self.preprocessing.shape)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        stored = self._stored[rows]
        pixels = (stored.transpose(0, 3, 1, 2) if self._channels_last else stored).reshape(-1, *self._sample)
        if self._sample == self.shape[1:]:
            return pixels
        images = (Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)) for image in pixels)
        return np.stack([self.preprocessing.fit(image) for image in images])


def is_array(value: Any) -> bool:
    return isinstance(value, DiskArray) or hasattr(value, "__array__")


def open_arrays(
    arrays: Any, source: str, preprocessing: Preprocessing | None, classes: Classes, inputs: Inputs
) -> IndexedData:
    columns, label_column = _separate(arrays, inputs, source)
    counts = [column.shape[0] for column in (*columns, label_column) if column is not None]
    if len(set(counts)) > 1:
        raise InputError(f"{source}: the arrays hold different numbers of samples: {counts}")
    for column in columns:
        if column.dtype.kind not in "biuf":
            raise InputError(f"{source}: inputs must be real numbers, not {column.dtype}")
        if 0 in column.shape:
            raise InputError(f"{source} is empty")
    labels = None if label_column is None else _labels(label_column[np.arange(counts[0])], classes, source)
    if len(columns) > 1 or not _holds_pixels(columns[0]):
        return IndexedData(source, columns, labels)
    pixels = PixelArray(columns[0], preprocessing)
    notes = [] if preprocessing else ["no preprocessing is known, so uint8 images are scaled to 0..1"]
    return IndexedData(source, [pixels], labels, pixels.preprocessing, notes=notes)


def _holds_pixels(column: Column) -> bool:
    shape = column.shape
    coloured = len(shape) == 4 and (shape[1] in COLOUR_MODES or shape[3] in COLOUR_MODES)
    return column.dtype == np.uint8 and (len(shape) == 3 or coloured)


def _labels(values: np.ndarray, classes: Classes, source: str) -> Labels:
    if values.dtype.kind == "U" and values.ndim == 1:
        return label_by_name(values.tolist(), classes, source)
    indices = check_indices(values, classes, source)
    return Labels(indices, known_names(classes) or [str(i) for i in range(class_count(classes) or indices.max() + 1)])


def _separate(arrays: Any, inputs: Inputs, source: str) -> tuple[list[Column], Column | None]:
    """The model's inputs in order, and the labels if there are any."""
    if isinstance(arrays, Mapping):
        arrays = _in_order(arrays, inputs, source)
    elif not isinstance(arrays, tuple | list):
        arrays = [arrays]
    elif arrays and isinstance(arrays[0], Mapping):
        arrays = [*_in_order(arrays[0], inputs, source), *arrays[1:]]
    elif arrays and isinstance(arrays[0], tuple | list) and all(map(is_array, arrays[0])):
        arrays = [*arrays[0], *arrays[1:]]
    if not arrays:
        raise InputError(f"{source} is empty")
    last = _as_column(arrays[-1], source) if is_array(arrays[-1]) else None
    # Other targets, such as masks and boxes, are not class labels, and are left out.
    is_label = last is not None and last.shape[1:] in ((), (1,))
    if inputs is None:
        count = len(arrays) - (len(arrays) > 1 and is_label and last is not None and last.dtype.kind != "f")
    else:
        count = inputs if isinstance(inputs, int) else len(inputs)
    if len(arrays) not in (count, count + 1):
        raise InputError(f"{source} has {len(arrays)} array(s) for a model with {count} input(s)")
    return [_as_column(array, source) for array in arrays[:count]], last if is_label and len(arrays) > count else None


def _in_order(arrays: Mapping[str, Any], inputs: Inputs, source: str) -> list[Any]:
    names = [] if inputs is None or isinstance(inputs, int) else list(inputs)
    labels = [key for key in arrays if key in LABEL_KEYS and key not in names][:1]
    if not any(name in arrays for name in names):
        names = [key for key in arrays if key not in labels]
    for name in names:
        if name not in arrays:
            raise InputError(f"{source} lacks the input {name!r}: it has {', '.join(map(str, arrays))}")
    return [arrays[key] for key in (*names, *labels)]


def _as_column(value: Any, source: str) -> Column:
    if not is_array(value):
        raise InputError(f"{source}: expected an array or a tensor, not {type(value).__name__}")
    if hasattr(value, "detach"):  # a torch tensor, perhaps on a GPU, with a gradient, or in bfloat16
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    column = value if isinstance(value, DiskArray) else np.asarray(value)
    if not column.shape:
        raise InputError(f"{source}: a single number has no batch axis; give batches, not samples")
    return column
