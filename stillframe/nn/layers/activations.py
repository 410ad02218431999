"""Activations as layers. `F` has the formulas."""

from typing import Any

import stillframe.nn.functional as F
from stillframe.nn.layer import Layer
from stillframe.nn.layers.weights import constant


class ReLU(Layer):
    def forward(self, input: Any) -> Any:
        return F.relu(input)


class ReLU6(Layer):
    def forward(self, input: Any) -> Any:
        return F.relu6(input)


class LeakyReLU(Layer):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, input: Any) -> Any:
        return F.leaky_relu(input, self.negative_slope)


class ELU(Layer):
    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, input: Any) -> Any:
        return F.elu(input, self.alpha)


class SELU(Layer):
    def forward(self, input: Any) -> Any:
        return F.selu(input)


class GELU(Layer):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Any) -> Any:
        return F.gelu(input, self.approximate)


class SiLU(Layer):
    def forward(self, input: Any) -> Any:
        return F.silu(input)


class Mish(Layer):
    def forward(self, input: Any) -> Any:
        return F.mish(input)


class GLU(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: Any) -> Any:
        return F.glu(input, self.axis)


class Sigmoid(Layer):
    def forward(self, input: Any) -> Any:
        return F.sigmoid(input)


class LogSigmoid(Layer):
    def forward(self, input: Any) -> Any:
        return F.logsigmoid(input)


class Tanh(Layer):
    def forward(self, input: Any) -> Any:
        return F.tanh(input)


class Softplus(Layer):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Any) -> Any:
        return F.softplus(input, self.beta, self.threshold)


class Hardtanh(Layer):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val = min_val
        self.max_val = max_val

    def forward(self, input: Any) -> Any:
        return F.hardtanh(input, self.min_val, self.max_val)


class Hardsigmoid(Layer):
    def forward(self, input: Any) -> Any:
        return F.hardsigmoid(input)


class Hardswish(Layer):
    def forward(self, input: Any) -> Any:
        return F.hardswish(input)


class Softmax(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: Any) -> Any:
        return F.softmax(input, self.axis)


class LogSoftmax(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: Any) -> Any:
        return F.log_softmax(input, self.axis)


class BinaryTanh(Layer):
    def forward(self, input: Any) -> Any:
        return F.binary_tanh(input)


class BinarySigmoid(Layer):
    def forward(self, input: Any) -> Any:
        return F.binary_sigmoid(input)


class PReLU(Layer):
    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = constant((num_parameters,), init, device, dtype)

    def forward(self, input: Any) -> Any:
        return F.prelu(input, self.weight)
