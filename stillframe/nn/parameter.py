"""The Tensors that a Layer learns."""

from collections.abc import Callable
from typing import Any

from stillframe.runtime.factories import to_tensor
from stillframe.runtime.tensor import Tensor


class Parameter(Tensor):
    """A leaf that holds a copy of `data`, and that a Layer lists among its `parameters()`."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(to_tensor(data)._value())
        self.requires_grad = requires_grad

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Change device or dtype without changing identity, so that tied weights stay tied."""
        new = convert(self)
        if new is not self:
            grad = None if self.grad is None else convert(self.grad)
            self._data, self._storage, self._seen = new._data, new._storage, new._seen
            self.grad = grad
