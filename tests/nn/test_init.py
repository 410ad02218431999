import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stillframe as sf
from stillframe import nn
from stillframe.nn import init


@pytest.mark.parametrize(
    ("fill", "options", "mean", "std"),
    [
        (init.uniform_, {"a": 1, "b": 4}, 2.5, 3 / math.sqrt(12)),
        (init.normal_, {"mean": -1, "std": 2}, -1, 2),
        (init.trunc_normal_, {"a": -1, "b": 1}, 0, 0.5396),
        (init.xavier_uniform_, {"gain": 2}, 0, 2 * math.sqrt(2 / 1500)),
        (init.xavier_normal_, {}, 0, math.sqrt(2 / 1500)),
        (init.kaiming_uniform_, {"a": 1}, 0, math.sqrt(1 / 500)),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "relu"}, 0, math.sqrt(2 / 1000)),
        (init.constant_, {"val": 3}, 3, 0),
    ],
)
def test_distributions(fill, options, mean, std):
    sf.seed(0)
    weight = nn.Parameter(sf.zeros((100, 50, 10)))
    assert fill(weight, **options) is weight and weight.grad_fn is None
    assert_allclose([weight.mean().item(), weight.std().item()], [mean, std], atol=0.02 * std)


@pytest.mark.parametrize("shape", [(5, 3), (3, 2, 4)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(sf.zeros(shape, np.float64), gain=2).numpy().reshape(shape[0], -1)
    assert_allclose(np.linalg.svd(matrix).S, 2)


def test_a_large_tensor_gets_the_stream_in_order():
    sf.seed(0)
    filled = init.uniform_(sf.zeros((3, 100_000)))
    sf.seed(0)
    assert_array_equal(filled, sf.rand((3, 100_000)))


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="two axes"):
        init.xavier_uniform_(sf.zeros(3))
    with pytest.raises(ValueError, match="no gain"):
        init.calculate_gain("swish")
    with pytest.raises(ValueError, match="less than 1%"):
        init.trunc_normal_(sf.zeros(3), a=5, b=6)
    with pytest.raises(TypeError, match="floating"):
        init.normal_(sf.arange(3))
