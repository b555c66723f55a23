"""Boxes: their overlap, non-maximum suppression, and the way from a model's input back to the photo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgekit.data.decode import Placement

MIN_SCORE = 0.001  # the customary floor for mAP, which needs the unlikely boxes too
MAX_CANDIDATES = 1000  # how many of the best candidates enter the suppression, as in torchvision's RetinaNet
MAX_BOXES = 100  # COCO's limit for one photo
_SUPPRESSION_BLOCK = 128  # boxes compared at once: one is slow in NumPy, and all are seldom needed


class Detections(NamedTuple):
    """The boxes of one sample."""

    boxes: np.ndarray
    """[box, 4]: left, top, right and bottom, in pixels."""
    scores: np.ndarray
    classes: np.ndarray

    def take(self, chosen: Any) -> Detections:
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])

    def over(self, threshold: float) -> Detections:
        return self.take(self.scores > threshold)

    def best(self, count: int) -> Detections:
        """Return those with the highest scores, in order. Of equal scores, the first comes first."""
        return self.take(np.argsort(-self.scores, kind="stable")[:count])

    def clipped(self, width: float, height: float) -> Detections:
        return self._replace(boxes=self.boxes.clip(0, [width, height, width, height]))

    def on_photo(self, placement: Placement, photo_size: Sequence[int]) -> Detections:
        """Map boxes from the model's input to the photo, whose size is its width and height."""
        origin = [placement.left, placement.top] * 2
        scale = [photo_size[0] / placement.width, photo_size[1] / placement.height] * 2
        return self._replace(boxes=(self.boxes - origin) * scale).clipped(*photo_size)


def box_areas(boxes: np.ndarray) -> np.ndarray:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def box_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the area that each of the first boxes shares with each of the second."""

    def shared_length(start: int, end: int) -> np.ndarray:
        lengths = np.minimum(first[:, end, None], second[:, end]) - np.maximum(first[:, start, None], second[:, start])
        return np.maximum(lengths, 0)

    return shared_length(0, 2) * shared_length(1, 3)


def box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union (IoU) of each of the first boxes with each of the second."""
    shared = box_intersections(first, second)
    union = box_areas(first)[:, None] + box_areas(second)[None] - shared
    return shared / np.where(union > 0, union, 1)


def suppress_overlaps(candidates: Detections, max_iou: float) -> Detections:
    """Return the best boxes in order, without those that overlap a better one of their class by over `max_iou`."""
    ranked = candidates.over(MIN_SCORE).best(MAX_CANDIDATES)
    kept: list[int] = []
    for start in range(0, len(ranked.scores), _SUPPRESSION_BLOCK):
        block = np.arange(start, min(start + _SUPPRESSION_BLOCK, len(ranked.scores)))
        block = block[~_suppresses(ranked.take(np.array(kept, int)), ranked.take(block), max_iou).any(0)]
        suppresses = _suppresses(ranked.take(block), ranked.take(block), max_iou)
        is_suppressed = np.zeros(len(block), bool)
        for position, index in enumerate(block.tolist()):
            if not is_suppressed[position]:
                kept.append(index)
                is_suppressed |= suppresses[position]
        if len(kept) >= MAX_BOXES:
            break
    return ranked.take(np.array(kept[:MAX_BOXES], int))


def _suppresses(better: Detections, worse: Detections, max_iou: float) -> np.ndarray:
    return (box_ious(better.boxes, worse.boxes) > max_iou) & (better.classes[:, None] == worse.classes)
