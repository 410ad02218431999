"""Optimizers, schedules and clipping. Names, defaults and formulas are PyTorch's, if it has any."""

from stillframe.optim import lr_scheduler
from stillframe.optim.adam import AdaBound, Adam, AdamW
from stillframe.optim.adaptive import SMORMS3, Adadelta, Adagrad, RMSprop, RMSpropGraves
from stillframe.optim.clipping import clip_grad_norm_, clip_grad_value_
from stillframe.optim.optimizer import Optimizer
from stillframe.optim.sgd import MSVAG, SGD

__all__ = [
    "MSVAG",
    "SGD",
    "SMORMS3",
    "AdaBound",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "RMSpropGraves",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
]
