"""Optimizers. Names, defaults and formulas are PyTorch's."""

from stillframe.optim.adam import Adam
from stillframe.optim.optimizer import Optimizer
from stillframe.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Optimizer"]
