import numpy as np
import pytest
import torch

from edgekit.exporters.native.isa import WEIGHT_LIMITS
from edgekit.graph import QParams
from edgekit.graph.qparams import quantize_bias
from edgekit.quantize.executor import fake_quantize
from edgekit.quantize.weights.int8_rounding import RowLimits, round_to_int8


def test_ties_round_to_even_and_extremes_saturate():
    quantized = QParams.affine(0.5, 3).quantize([0.25, 0.75, -0.25, 0, 1e30, -np.inf])
    assert quantized.tolist() == [4, 4, 2, 3, 255, 0]


@pytest.mark.parametrize("values", [[0.0], [7.0, 7.0], [-2.0], [-1e-20, 3e-20], [-5.0, 1000.0]])
def test_min_max_parameters_hold_their_values_and_zero(values):
    qparams = QParams.covering(values)
    assert qparams.dequantize(qparams.quantize(0.0)) == 0
    assert np.abs(qparams.dequantize(qparams.quantize(values)) - values).max() <= qparams.scale * 0.501


@pytest.mark.parametrize("seed", range(5))
def test_the_executor_rounds_as_the_graph_defines(seed):
    random = np.random.default_rng(seed)
    qparams = QParams.affine(random.uniform(0.01, 1), random.integers(0, 256, (4, 1)), random.uniform(0.1, 1, (4, 1)))
    x = random.standard_normal((4, 500), np.float32) * 20
    np.testing.assert_array_equal(fake_quantize(torch.tensor(x), qparams), qparams.dequantize(qparams.quantize(x)))


def test_a_clip_is_implied_only_where_saturation_does_it():
    assert QParams.affine(6 / 255).saturates_within((0, 6)) and QParams.affine(3 / 255).saturates_within((0, 6))
    assert not QParams.affine(8 / 255).saturates_within((0, 6)) and not QParams.affine(1.0, 20).saturates_within(
        (0, np.inf)
    )


def test_a_bias_is_never_clipped():
    with pytest.raises(OverflowError):
        quantize_bias(np.array([2.0]), np.array([1e-12]))


def correlated_layer(seed, terms=96):
    random = np.random.default_rng(seed)
    inputs = (
        random.standard_normal((2000, 6)) @ random.standard_normal((6, terms))
        + random.standard_normal((2000, terms)) / 5
    )
    return random.standard_normal((1, 24, terms), np.float32), inputs, np.cov(inputs.T)[None].astype(np.float32)


@pytest.mark.parametrize("terms", [9, 96])
def test_compensation_beats_nearest_rounding_and_keeps_zeros(terms):
    weights, inputs, covariance = correlated_layer(0, terms)
    weights[..., ::7] = 0

    def error(covariance):
        quantized, scale = round_to_int8(weights, covariance, RowLimits(7, np.zeros(1)))
        assert np.abs(quantized).max() <= 7 and not quantized[..., ::7].any()
        return np.square(inputs @ (quantized * scale[..., None] - weights)[0].T).mean()

    assert error(covariance) < error(None) / 2


@pytest.mark.parametrize("seed", range(3))
def test_rounding_keeps_within_the_budget_of_a_narrow_accumulator(seed):
    weights, _, covariance = correlated_layer(seed, 90)
    accumulator = WEIGHT_LIMITS.accumulator
    free, _ = round_to_int8(weights, covariance, RowLimits(64, np.zeros(1)))
    quantized, scale = round_to_int8(weights, covariance, RowLimits(64, np.zeros(1), accumulator, taps=9))
    peak, free_peak = (accumulator.partial_sums(each, taps=9).peak.max() for each in (quantized, free))
    assert peak <= accumulator.limit < free_peak
    assert np.abs(quantized * scale[..., None] - weights).mean() < 0.05
