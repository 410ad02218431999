"""Neural-network layers. Names, defaults, weight layouts and `state_dict` keys are PyTorch's."""

from stillframe.nn import functional
from stillframe.nn.layer import Layer
from stillframe.nn.layers import Flatten, Linear, ReLU, Sequential, Sigmoid, Tanh
from stillframe.nn.parameter import Parameter

__all__ = [
    "Flatten",
    "Layer",
    "Linear",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "functional",
]
