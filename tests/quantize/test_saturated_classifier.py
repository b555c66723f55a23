import numpy as np
from torch import nn

from edgekit.capture.program import trace
from edgekit.quantize.calibration.distortion import Distortion


def test_an_error_in_the_logits_counts_where_the_probabilities_are_saturated():
    """A classifier is that sure of its own training samples, which people calibrate on."""
    random = np.random.default_rng(0)
    x = np.eye(5, dtype=np.float32)[random.integers(5, size=50)]
    graph, _ = trace(nn.Linear(5, 5).eval(), [x[:1]], None, ())

    def distortion(margin):
        logits = margin * x + random.standard_normal(x.shape, np.float32)
        noisy = logits + 0.3 * logits.std() * random.standard_normal(x.shape, np.float32)
        measured = Distortion(graph, [logits], True, None)
        return measured.has_value_term, measured.measure([x], [logits], [noisy]).mean()

    assert not distortion(margin=2)[0]
    assert distortion(margin=30)[1] > 0.05
