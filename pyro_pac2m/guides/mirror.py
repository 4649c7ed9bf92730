"""Mirrors a Bayesian network's parameters in Pyro's store. The module owns them.

Values go the other way only from a stored tensor that no network has held, since the user must
have loaded that one. They are copied once.
"""

import re
from itertools import count
from typing import Any
from weakref import WeakSet, ref

import pyro
from torch import Tensor, nn
from torch.distributions.constraints import real
from torch.utils.weak import WeakIdKeyDictionary

from pyro_pac2m._runtime.dispatch import without_dispatch_modes

#: For each tensor, the network that has last had it as a parameter, or has copied it.
_HOLDERS = WeakIdKeyDictionary()
#: The networks whose parameters have been noted there, which a copy's or a pickle's have not.
_NOTED: WeakSet[Any] = WeakSet()


def take_loaded(network: Any) -> str:
    """Copy into the network what has been loaded for it, and return its name in the store."""
    own = dict(network.module.named_parameters())
    name = network.name or _default_name(network, own)
    loaded = {path: tensor for path, tensor in _under(name).items() if tensor not in _HOLDERS}
    taken = [path for path in loaded if path in own and loaded[path] is not own[path]]
    if misfit := _misfit(name, loaded, own):
        raise ValueError(misfit)
    if network in _NOTED and (new := [path for path in taken if own[path] not in _HOLDERS]):
        raise ValueError(
            f"The store has loaded '{name}.{new[0]}', and the network's own has been replaced too. "
            "To show which is the later, call the network once between the two."
        )
    for path in taken:
        with without_dispatch_modes():  # or a trial run of the model would undo it
            own[path].data.copy_(loaded[path].data)
    held = [param for param in own.values() if isinstance(param, nn.Parameter)]
    _HOLDERS.update(dict.fromkeys([*held, *loaded.values()], ref(network)))
    _NOTED.add(network)
    return name


def mirror(module: nn.Module, name: str) -> None:
    """Put the module's own tensors into the store, and show the trainable ones to the loss."""
    store, stored = pyro.get_param_store(), _under(name)
    for path, own in module.named_parameters():
        if isinstance(own, nn.Parameter) and (own.requires_grad or path in stored):
            key, old = f"{name}.{path}", stored.get(path)
            if old is not own:  # pyro.module may have given the old one a second name
                keys = [key, *(k for k, tensor in store.named_parameters() if tensor is old)]
                params: Any = dict.fromkeys(keys, own)
                store.set_state({"params": params, "constraints": dict.fromkeys(keys, real)})
            if own.requires_grad:
                pyro.param(key)


def _default_name(network: Any, own: dict[str, Tensor]) -> str:
    """Where the store mirrors this network, or else has loaded it, or else has room."""
    prefixes = {key.partition(".")[0] for key in list(pyro.get_param_store())}
    groups = {p: _under(p) for p in sorted(prefixes) if re.fullmatch(r"to_bayesian(_\d+)?", p)}
    params, holder = set(own.values()), ref(network)
    for name, group in groups.items():
        if group and all(t in params or _HOLDERS.get(t) == holder for t in group.values()):
            return name
    loaded = [n for n, group in groups.items() if any(t not in _HOLDERS for t in group.values())]
    fitting = [name for name in loaded if not _misfit(name, groups[name], own)]
    if len(fitting) > 1:
        raise ValueError(
            f"The loaded store holds the networks {fitting}, in the order of their first use, and "
            f"each fits this one. Say which it is, as in to_bayesian(..., name={fitting[-1]!r})."
        )
    every = (f"to_bayesian_{number}" if number > 1 else "to_bayesian" for number in count(1))
    return [*fitting, *loaded, next(name for name in every if name not in groups)][0]


def _under(name: str) -> dict[str, Tensor]:
    stored, start = list(pyro.get_param_store().named_parameters()), f"{name}."
    return {key.removeprefix(start): tensor for key, tensor in stored if key.startswith(start)}


def _misfit(name: str, stored: dict[str, Tensor], own: dict[str, Tensor]) -> str | None:
    cure = "Give this network another name, or call pyro.clear_param_store()."
    if stored and own.keys().isdisjoint(stored):
        return f"The store has loaded '{name}.{min(stored)}', which this network lacks. {cure}"
    for path, tensor in stored.items():
        if path in own and tensor.shape != own[path].shape:
            shapes = f"{tuple(tensor.shape)}, not {tuple(own[path].shape)}"
            return f"The stored parameter '{name}.{path}' has the shape {shapes}. {cure}"
    return None
