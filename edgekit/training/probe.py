"""The linear probe: logistic regression on a model's frozen features, written into its last layer.

Fine-tuning starts from it, because the gradients of a random last layer distort the features (Kumar et al., 2022,
"Fine-tuning can distort pretrained features and underperform out-of-distribution").
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import require
from edgekit.training.objective import Inputs, logits_of
from edgekit.training.samples import Samples
from edgekit.training.scores import device_of, evaluating

_INVERSE_REGULARIZATION = 10
"""scikit-learn's C, for features whose variances sum to 1. On small tasks of photos and clothes, 3 to 30 did best."""
_MAX_SAMPLES = 10_000
"""A heuristic: with more data the probe is only a start, and is not worth more time and memory."""
_UNSEEN_CLASS_BIAS = -10.0
"""A class without samples is never the answer, though training can still raise it."""


class LinearProbe:
    """`layer` names the model's last layer: a linear one, or a 1×1 convolution whose outputs may be averaged."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        self.model = model
        self.layer: Any = model.get_submodule(layer)

    def gives_the_logits(self, inputs: Inputs) -> bool:
        """Whether the model's logits are this layer's outputs, with no norm, activation or other head after it."""
        features, logits = self._run(inputs)
        if features.ndim != 2:
            return False
        expected = functional.linear(features, self.layer.weight.flatten(1), self.layer.bias)
        return expected.shape == logits.shape and torch.allclose(expected, logits, rtol=1e-3, atol=1e-4)

    def read(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the labels of the samples, or of a draw in which every class has its turn."""
        labels = samples.labels
        assert labels is not None
        rows = _by_turns(labels)[:_MAX_SAMPLES]
        features = [self._run(inputs)[0] for inputs, _ in samples.in_order(None, device_of(self.model), rows)]
        return torch.cat(features).cpu().numpy(), labels[rows]

    def fit(self, features: np.ndarray, labels: np.ndarray, class_weights: np.ndarray) -> None:
        """Set the layer's weights. Within the fit, `class_weights` multiply each class's loss."""
        weight = np.zeros(self.layer.weight.shape[:2])
        bias = np.full(len(weight), _UNSEEN_CLASS_BIAS)
        seen = np.unique(labels)
        mean, scale = features.mean(0), max(float(np.sqrt(features.var(0).sum())), 1e-12)
        if len(seen) > 1:
            coefficients, intercepts = _logistic_regression((features - mean) / scale, labels, class_weights[labels])
            weight[seen], bias[seen] = coefficients / scale, intercepts - coefficients @ mean / scale
        with torch.no_grad():
            self.layer.weight.copy_(torch.from_numpy(weight).reshape(self.layer.weight.shape))
            self.layer.bias.copy_(torch.from_numpy(bias))

    def _run(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the layer's input, averaged over any pixels, and the model's logits."""
        seen: list[Tensor] = []

        def keep_input(_: nn.Module, layer_inputs: Any) -> None:
            seen.append(layer_inputs[0])

        with evaluating(self.model), self.layer.register_forward_pre_hook(keep_input):
            logits = logits_of(self.model(*inputs))
        features = seen[-1] if seen else torch.empty(0)
        return features.mean((2, 3)) if features.ndim == 4 else features.clone(), logits


def _by_turns(labels: np.ndarray) -> np.ndarray:
    """Return all rows, with a random one of each class first, then a second of each, and so on."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turns = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.argsort(turns, kind="stable")]


def _logistic_regression(x: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of coefficients and an intercept for each class among the labels."""
    regression = require("sklearn.linear_model", "train").LogisticRegression(C=_INVERSE_REGULARIZATION)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of few samples for many classes, or of convergence: validation judges it
        regression.fit(x, labels, sample_weight=weights)
    coefficients, intercepts = regression.coef_, regression.intercept_
    if len(coefficients) > 1:
        return coefficients, intercepts
    halves = np.array([-0.5, 0.5])  # two classes have one row, which is the difference of their logits
    return halves[:, None] * coefficients, halves * intercepts
