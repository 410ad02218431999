"""Data-parallel training over MPI. Start the script with `mpiexec -n N python script.py`.

Every rank must make the same calls in the same order, whether eagerly or in compiled code.
"""

from collections.abc import Iterable, Mapping

from stillframe.nn import Layer
from stillframe.runtime import collective, job
from stillframe.runtime.collective import average, rank, world_size
from stillframe.runtime.tensor import Tensor

__all__ = ["average", "average_gradients", "broadcast_parameters", "rank", "world_size"]

job.end_job_on_early_error()


def broadcast_parameters(
    model: Layer | Mapping[str, Tensor] | Iterable[Tensor], root: int = 0
) -> None:
    """Overwrite a Layer's parameters and buffers, or the given Tensors, with those of `root`."""
    state = model.state_dict() if isinstance(model, Layer) else model
    collective.broadcast(_listed(state.values() if isinstance(state, Mapping) else state), root)


def average_gradients(model: Layer | Iterable[Tensor]) -> None:
    """Replace each parameter's gradient with its mean over all ranks.

    A gradient that is None counts as zeros, and stays None only if it is None on every rank.
    """
    collective.average_gradients(_listed(model.parameters() if isinstance(model, Layer) else model))


def _listed(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
