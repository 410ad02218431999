"""The Tensors that a Layer learns."""

from typing import Any

from stillframe.runtime.factories import to_tensor
from stillframe.runtime.tensor import Tensor


class Parameter(Tensor):
    """A leaf that holds a copy of `data`, and that a Layer lists among its `parameters()`."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(to_tensor(data)._value())
        self.requires_grad = requires_grad

    def _move(self, device: str) -> None:
        """Change device without changing identity, so that tied weights stay tied."""
        if device != self.device:
            moved = self.detach().to(device)
            grad = None if self.grad is None else self.grad.to(device)
            self._data, self._storage, self._seen = moved._data, moved._storage, moved._seen
            self.grad = grad
