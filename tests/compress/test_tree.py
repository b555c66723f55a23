import csv
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

from edgekit import InputError
from edgekit.compress import DecisionTree

# Navel and colour tie at the root, and the book takes navel.
FEATURES = ["navel", "color", "root", "sound", "texture", "touch"]


@pytest.mark.parametrize(("pruning", "accuracy", "leaves"), [("none", 42.9, 11), ("pre", 71.4, 3), ("post", 71.4, 7)])
def test_the_watermelon_trees(shared_data, pruning, accuracy, leaves):
    rows = list(csv.DictReader((shared_data / "watermelon.csv").read_text("utf-8").splitlines()))
    train, validation = ([row for row in rows if row["split"] == split] for split in ("train", "validation"))
    tree = DecisionTree.fit(train, FEATURES, "good", pruning, validation)
    assert (round(tree.accuracy(validation), 1), tree.leaves) == (accuracy, leaves)


@pytest.mark.parametrize("labels", ["是否?", "x"])
def test_the_file_answers_as_the_tree_does(tmp_path, labels):
    random = np.random.default_rng(0)
    rows = [
        dict(zip("abcy", [*random.choice(list("p青r"), 3), random.choice(list(labels))], strict=True))
        for _ in range(40)
    ]
    tree = DecisionTree.fit(rows, "abc", "y")
    tree.export(tmp_path / "tree.onnx")
    onnx.checker.check_model(tmp_path / "tree.onnx", full_check=True)
    asked = list(itertools.product(["p", "青", "r", "unseen"], repeat=3))
    (answers,) = onnxruntime.InferenceSession(tmp_path / "tree.onnx").run(None, {"rows": np.array(asked, object)})
    assert answers.tolist() == [tree.predict(dict(zip("abc", row, strict=True))) for row in asked]
    assert set(answers) == set(labels)


def test_pruning_needs_validation_rows():
    with pytest.raises(InputError, match="validation"):
        DecisionTree.fit([{"a": "p", "y": "q"}], ["a"], "y", "post")
