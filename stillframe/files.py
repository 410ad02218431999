"""Saving and loading state, as safetensors."""

import os
from collections.abc import Mapping

from safetensors.numpy import load_file, save_file

from stillframe.runtime.factories import from_numpy
from stillframe.runtime.tensor import Tensor


def save(state: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    save_file({name: tensor.detach().copy().numpy() for name, tensor in state.items()}, path)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    return {name: from_numpy(array) for name, array in load_file(path).items()}
