"""Keeps a fit's parameters, whatever becomes of the store and the modules that it trained."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.params.param_store import ParamStoreDict, StateDict, user_param_name
from torch import Tensor, nn

from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup

#: A tensor that a program uses, and the value that it is to have.
Pairs = list[tuple[Tensor, Tensor]]
#: What holds a module, the module's class, and a tensor's name within it.
Address = tuple[str, str, str]
#: A module, and the name and the tensor of one of its buffers.
Place = tuple[nn.Module, str, Tensor]


def buffers_of(call: Call) -> list[Tensor]:
    """The running statistics, and other buffers, of the modules that a model and guide reach."""
    return list(dict.fromkeys(buffer for _, _, buffer in _buffer_places(call[:2])))


def _buffer_places(roots: Any) -> list[Place]:
    found = (item for item in Reachable(roots).objects if isinstance(item, nn.Module))
    modules = dict.fromkeys(part for module in found for part in module.modules())
    return [(m, name, buffer) for m in modules for name, buffer in m.named_buffers(recurse=False)]


def picklable(state: StateDict) -> StateDict:
    """Without the weak references that ``pyro.param`` leaves on the tensors."""
    store = ParamStoreDict()
    store.set_state(state)
    return store.get_state()


class Parameters:
    """The tensors that a fit trained, and a copy of the values that they had at its end."""

    def __init__(
        self, store: StateDict, others: Iterable[Tensor] = (), buffers: Iterable[Place] = ()
    ) -> None:
        self.store = store
        #: A buffer may be assigned anew, so its module and its name are kept with it.
        self._buffers = list(buffers)
        tensors = [*store["params"].values(), *others, *(t for _, _, t in self._buffers)]
        self.values = {tensor: tensor.detach().clone() for tensor in dict.fromkeys(tensors)}
        #: After a pickle: the parameters whose modules this process lacks, and if there are any,
        #: what the pickle held, to try again with.
        self.lost: list[str] = []
        self.as_opened: dict[str, Any] = {}

    @classmethod
    def of(cls, call: Call, trained: dict[str, Tensor]) -> "Parameters":
        """The ``trained`` tensors, what else of the store the call reads, and the buffers."""
        state = pyro.get_param_store().get_state()
        names = set(trained)
        if state["params"].keys() - names:  # poutine.block may hide a parameter from training
            try:
                with pyro.get_param_store().scope(_part(state, names)) as read:
                    with sandbox(call), poutine.block():
                        RunSetup().run_until_known(call)
                names |= read["params"].keys()
            except Exception as error:  # a model that only its own loss can run may read any
                if is_out_of_memory(error):
                    raise
                names |= state["params"].keys()
        return cls(_part(state, names), trained.values(), _buffer_places(call[:2]))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """In the block, the store holds just these tensors, and they hold the fit's values."""
        if self.lost:
            raise ValueError(
                f"The fit has trained '{self.lost[0]}', but the module that held it is not found "
                "here. Define the module as it was in training, and call to_bayesian on it if you "
                "did then."
            )
        later = [(tensor, tensor.data) for tensor, _ in self._changed()]
        try:
            for tensor, _ in later:
                tensor.data = self.values[tensor].to(tensor, copy=True)
            with pyro.get_param_store().scope(self.store.copy()), self._with_own_buffers():
                yield
        finally:
            for tensor, data in later:
                tensor.data = data

    def stored(self, roots: Any) -> dict[str, Any]:
        """As plain data. A function is pickled by name, without the modules that it uses."""
        if self.lost:
            return self.as_opened | {"store": picklable(self.as_opened["store"])}
        with self._with_own_buffers():
            found = sorted(_addresses(roots).items(), key=lambda item: len(item[0][2]))
        homes = {tensors[0]: address for address, tensors in found if len(tensors) == 1}
        return {
            "store": picklable(self.store),
            "tensors": [(tensor, homes.get(tensor)) for tensor in self.values],
            "changed": self._changed(),
        }

    @classmethod
    def restored(cls, stored: dict[str, Any], roots: Any) -> tuple["Parameters", Pairs]:
        """From :meth:`stored`, with the tensors of the modules that were not pickled along."""
        for tensor, value in stored["changed"]:
            tensor.data = value
        own = cls(stored["store"], [tensor for tensor, _ in stored["tensors"]])
        outside, own.lost = _twins(dict(stored["tensors"]), own.store, _addresses(roots))
        for tensor, twin in outside.items():
            own.values[twin] = own.values.pop(tensor)
        params = {name: outside.get(p, p) for name, p in own.store["params"].items()}
        own.store = {"params": params, "constraints": own.store["constraints"]}
        own.note_buffers(roots)
        own.as_opened = stored if own.lost else {}
        return own, [(twin, tensor.detach()) for tensor, twin in outside.items()]

    def note_buffers(self, roots: Any) -> None:
        """Find where the modules within reach hold these tensors as buffers."""
        self._buffers = [place for place in _buffer_places(roots) if place[2] in self.values]

    @contextmanager
    def _with_own_buffers(self) -> Iterator[None]:
        later = [(module, name, getattr(module, name, None)) for module, name, _ in self._buffers]
        try:
            for module, name, buffer in self._buffers:
                setattr(module, name, buffer)
            yield
        finally:
            for module, name, value in later:
                setattr(module, name, value)

    def _changed(self) -> Pairs:
        pairs = self.values.items()
        return [(t, v) for t, v in pairs if t.is_sparse or not torch.equal(t, v.to(t))]


def _twins(
    homes: dict[Tensor, Address | None], store: StateDict, found: dict[Address, list[Tensor]]
) -> tuple[dict[Tensor, Tensor], list[str]]:
    """For each pickled tensor whose module stayed behind, the one that this process has there.

    The list names the parameters that have none.
    """
    names = {param: name for name, param in store["params"].items()}
    held = {tensor for tensors in found.values() for tensor in tensors}
    taken, twins, lost = {*names, *homes}, {}, []
    for tensor in (tensor for tensor in names | homes if tensor not in held):
        home, name = homes.get(tensor), names.get(tensor, "")
        member = user_param_name(name)
        if home is None and member == name:
            continue  # no module held it
        # Format 2 has no addresses, but pyro.module has named the tensor within its module.
        places = [home] if home else [address for address in found if address[2] == member]
        fitting = {t for at in places for t in found.get(at, ()) if t.shape == tensor.shape} - taken
        if len(fitting) == 1:
            taken |= fitting
            twins[tensor] = fitting.pop()
        elif name:
            lost.append(name)
    return twins, lost


def _part(state: Any, names: set[str]) -> Any:
    return {part: {n: v for n, v in state[part].items() if n in names} for part in state}


def _addresses(roots: Any) -> dict[Address, list[Tensor]]:
    held = [(repr(slot.key), slot.value) for slot in Reachable(roots).slots]
    found: dict[Address, dict[Tensor, None]] = {}
    for key, module in [*((f"root {i}", root) for i, root in enumerate(roots)), *held]:
        if isinstance(module, nn.Module):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                found.setdefault((key, type(module).__name__, name), {})[tensor] = None
    return {address: list(tensors) for address, tensors in found.items()}


class InStore(Stored):
    """A model or guide that runs, methods included, on its own parameters.

    Without this, two autoguides would take each other's parameters from the global store.
    """

    #: For the modules that a pickle had to leave behind. A call loads these values into them.
    outside: Pairs = []

    def __init__(self, wrapped: Callable[..., Any], store: StateDict, outside: Any = ()) -> None:
        self.__wrapped__, self._store, self.outside = wrapped, store, list(outside)

    @property
    def own_store(self) -> StateDict:
        """The parameters and their constraints."""
        return self._store

    def own_scope(self) -> Any:
        """A context in which the wrapped function has its parameters."""
        for tensor, value in self.outside:
            tensor.data = value
        return pyro.get_param_store().scope(self._store)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.own_scope():
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        return InStore(value, self._store, self.outside) if callable(value) else value

    def _stored_state(self) -> dict[str, Any]:
        return vars(self) | {"_store": picklable(self._store), "outside": []}


def carrying(functions: Iterable[Any], store: StateDict, outside: Any = ()) -> list[InStore]:
    """The functions, each with ``store`` as its own."""
    return [InStore(function, store, outside) for function in functions]


def unwrapped(function: Any) -> Any:
    """The model or guide without its store."""
    return function.__wrapped__ if isinstance(function, InStore) else function


@contextmanager
def opened(model: Any, guide: Any) -> Iterator[tuple[Any, Any]]:
    """The model and guide themselves, in the store that the guide carries, if it has one."""
    if not isinstance(guide, InStore):
        yield model, guide
        return
    store = pyro.get_param_store()
    with guide.own_scope():
        yield unwrapped(model), unwrapped(guide)
    # Pyro's optimisers look up names in the current store, whose own parameters must stay.
    for state in (guide.own_store, store.get_state()):
        store.set_state(state)
