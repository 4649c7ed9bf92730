"""Fails if a module other than these subclasses a torch mode, which slows every operation."""

import importlib
import pkgutil
import sys

from torch.overrides import TorchFunctionMode

import pyro_pac2m
from pyro_pac2m._runtime.dispatch import DispatchMode

ALLOWED = {
    "_runtime.indices",  # only in trial runs
    "_runtime.random_state",
    "_runtime.sandbox",
    "engines.compiling.assumptions",
    "engines.noise",
    "engines.precision",
    "engines.vmap",  # only after a particle has failed a validation
    "guides.serving",  # only while a network is exported
    "points.operations",
    "points.recorder",
    "points.tape",
    "scoring.trial",  # only while a prediction is planned
    "tools.comparison.data_tape",  # only while folds are planned
    "tools.comparison.slicing",  # the same
    "tools.joint.latents",
    "training.batching.joining",  # only while batches are checked
}


def descendants(cls):
    return [found for child in cls.__subclasses__() for found in (child, *descendants(child))]


for module in pkgutil.walk_packages(pyro_pac2m.__path__, "pyro_pac2m."):
    importlib.import_module(module.name)
homes = {mode.__module__ for mode in descendants(TorchFunctionMode) + descendants(DispatchMode)}
ours = {home.removeprefix("pyro_pac2m.") for home in homes if home.startswith("pyro_pac2m.")}
if ours != ALLOWED:
    sys.exit(f"The modules with torch modes differ from the list in {__file__}: {ours ^ ALLOWED}")
