"""Fails if a module other than these subclasses a torch mode, which slows every operation."""

import importlib
import pkgutil
import sys

from torch.overrides import TorchFunctionMode

import pyro_pac2m
from pyro_pac2m._runtime.dispatch import DispatchMode

ALLOWED = {
    "engines.compiling.assumptions",
    "engines.noise",
    "engines.precision",
    "guides.serving",  # only while a network is exported
    "_runtime.random_state",
    "_runtime.sandbox",
    "tools.reports.latents",
    "points.run",
    "points.recorder",
    "points.tape",
}


def descendants(cls):
    return [found for child in cls.__subclasses__() for found in (child, *descendants(child))]


for module in pkgutil.walk_packages(pyro_pac2m.__path__, "pyro_pac2m."):
    importlib.import_module(module.name)
homes = {mode.__module__ for mode in descendants(TorchFunctionMode) + descendants(DispatchMode)}
ours = {home.removeprefix("pyro_pac2m.") for home in homes if home.startswith("pyro_pac2m.")}
if ours != ALLOWED:
    sys.exit(f"The modules with torch modes differ from the list in {__file__}: {ours ^ ALLOWED}")
