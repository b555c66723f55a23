"""Decision trees over categories, split by information gain, with pre-pruning or post-pruning."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgekit.errors import InputError
from edgekit.files import write_atomically

Row = Mapping[str, str]
Condition = tuple[str, str]


@dataclass
class _Node:
    label: str
    """The majority's, which also answers for values that training never saw."""
    feature: str = ""
    children: dict[str, "_Node"] = field(default_factory=dict)

    def predict(self, row: Row) -> str:
        child = self.children.get(row[self.feature]) if self.children else None
        return child.predict(row) if child else self.label

    def walk(self, path: tuple[Condition, ...] = ()) -> Iterator[tuple["_Node", tuple[Condition, ...]]]:
        yield self, path
        for value, child in self.children.items():
            yield from child.walk((*path, (self.feature, value)))


@dataclass
class DecisionTree:
    features: list[str]
    target: str
    root: _Node

    @classmethod
    def fit(
        cls,
        rows: Sequence[Row],
        features: Sequence[str],
        target: str,
        pruning: Literal["none", "pre", "post"] = "none",
        validation: Sequence[Row] = (),
    ) -> Self:
        """Rows map column names to categories, as `csv.DictReader` gives them. Ties go to the earlier feature.

        Pruning changes the tree only where that makes strictly more of `validation` right.
        """
        if pruning not in ("none", "pre", "post") or (pruning != "none" and not validation):
            raise InputError("pruning is none, or else pre or post with validation rows")
        if not rows or not features:
            raise InputError("a tree needs rows and features")
        if missing := {name for row in (*rows, *validation) for name in (*features, target) if row.get(name) is None}:
            raise InputError(f"some rows lack {', '.join(sorted(missing))}")
        values = {name: list(dict.fromkeys(row[name] for row in rows)) for name in (*features, target)}

        def where(some: Sequence[Row], feature: str, value: str) -> list[Row]:
            return [row for row in some if row[feature] == value]

        def entropy_sum(some: Sequence[Row]) -> float:
            return -sum(count * math.log2(count / len(some)) for count in Counter(r[target] for r in some).values())

        def leaf(some: Sequence[Row], otherwise: str) -> _Node:
            return _Node(max(values[target], key=lambda label: len(where(some, target, label))) if some else otherwise)

        def grow(seen: Sequence[Row], held: Sequence[Row], free: Sequence[str], otherwise: str) -> _Node:
            stop = leaf(seen, otherwise)
            free = [name for name in free if len({row[name] for row in seen}) > 1]
            if not free or entropy_sum(seen) == 0:
                return stop
            best = min(free, key=lambda name: round(sum(entropy_sum(where(seen, name, v)) for v in values[name]), 9))
            split = _Node(stop.label, best, {v: leaf(where(seen, best, v), stop.label) for v in values[best]})

            def right(node: _Node) -> int:
                return sum(node.predict(row) == row[target] for row in held)

            if pruning == "pre" and right(split) <= right(stop):
                return stop
            split.children = {
                v: grow(where(seen, best, v), where(held, best, v), free, stop.label) for v in values[best]
            }
            return stop if pruning == "post" and right(stop) > right(split) else split

        return cls(list(features), target, grow(rows, validation, features, ""))

    def predict(self, row: Row) -> str:
        return self.root.predict(row)

    def accuracy(self, rows: Sequence[Row]) -> float:
        """In percent."""
        return 100 * sum(self.predict(row) == row[self.target] for row in rows) / len(rows)

    @property
    def leaves(self) -> int:
        return sum(not node.children for node, _ in self.root.walk())

    def export(self, path: str | Path) -> None:
        """Write ONNX that takes strings of shape (rows, features) as `rows`, and gives a `label` for each row."""
        nodes, paths = zip(*self.root.walk(), strict=True)
        conditions = list(dict.fromkeys(step for steps in paths for step in steps)) or [(self.features[0], "")]
        # A node scores its depth, less a large penalty for each condition on its path that fails.
        penalty = len(self.features) + 1
        constants = {
            "columns": np.array([self.features.index(feature) for feature, _ in conditions]),
            "values": np.array([str(value) for _, value in conditions], object),
            "paths": np.float32(penalty) * np.array([[c in steps for steps in paths] for c in conditions], np.float32),
            "depths": np.array([len(steps) * (1 - penalty) for steps in paths], np.float32),
            "labels": np.array([str(node.label) for node in nodes], object),
        }
        graph = helper.make_graph(
            [
                helper.make_node("Gather", ["rows", "columns"], ["asked"], axis=1),
                helper.make_node("Equal", ["asked", "values"], ["holds"]),
                helper.make_node("Cast", ["holds"], ["ones"], to=TensorProto.FLOAT),
                helper.make_node("Gemm", ["ones", "paths", "depths"], ["scores"]),
                helper.make_node("ArgMax", ["scores"], ["deepest"], axis=1, keepdims=0),
                helper.make_node("Gather", ["labels", "deepest"], ["label"]),
            ],
            "tree",
            [helper.make_tensor_value_info("rows", TensorProto.STRING, ["rows", len(self.features)])],
            [helper.make_tensor_value_info("label", TensorProto.STRING, ["rows"])],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        write_atomically(Path(path), model.SerializeToString())
