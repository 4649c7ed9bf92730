"""Finds the Python state that a model can reach: attributes, closures, globals and containers."""

import functools
import logging
import os
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np
import pyro.infer
import pyro.optim
import torch
from pyro.params.param_store import ParamStoreDict
from pyro.poutine import Trace

#: A walk ends after so many slots, which take about as long as a step of a large model.
_MAX_SLOTS = 50_000
#: A longer container holds data rather than settings, and only its length is watched.
_MAX_ITEMS = 1_000
#: A global's attributes are followed through so many modules, as in ``project.config.beta``.
_MODULE_DEPTH = 2
#: The model and the guide come first among a call's four parts.
_PARTS_OF_A_CALL = 4
#: The folders of Python's own library and of installed packages.
_INSTALLED = tuple(
    os.path.join(path, "")
    for path in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)
# These are libraries even in a checkout of their own.
_FRAMEWORKS = {"torch", "pyro", "pyro_pac2m", "builtins"}
#: The attribute in which a guide carries what it was trained on. No model reads it.
ORIGIN_ATTRIBUTE = "_pac2m_origin"
_CONTAINERS = (dict, list, deque, set)
SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None))
#: The walk does not enter these. They hold data or a library's own state.
_OPAQUE = (
    *SCALARS,
    *(torch.Tensor, np.ndarray, Trace, ParamStoreDict, logging.Logger),
    *(pyro.infer.ELBO, pyro.infer.SVI, pyro.optim.PyroOptim, torch.optim.Optimizer),
)


class Slot(NamedTuple):
    """``container[key]`` held ``value`` when it was found."""

    container: Any
    key: Any
    value: Any

    @property
    def address(self) -> tuple[int, Any]:
        """A key that is the same for the same slot, whenever it is found."""
        owner = self.container.owner if isinstance(self.container, _View) else self.container
        return id(owner), self.key

    def holds(self) -> bool:
        """Whether the slot still has the value that it was found with, or an equal number or
        string.
        """
        now = self.now()
        is_same_scalar = isinstance(now, SCALARS) and type(now) is type(self.value)
        return now is self.value or bool(is_same_scalar and now == self.value)

    def now(self) -> Any:
        """The current value, or None if the slot is gone."""
        try:
            return self.container[self.key]
        except (LookupError, ValueError, AttributeError):  # a key, a cell or an attribute is gone
            return None


class _View:
    """Lets a slot read and write something that is no container as if it were one."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


class _Cell(_View):
    """A closure's variable."""

    def __getitem__(self, key: str) -> Any:
        return self.owner.cell_contents

    def __setitem__(self, key: str, value: Any) -> None:
        self.owner.cell_contents = value


class _Class(_View):
    """A class's own attributes."""

    def __getitem__(self, key: str) -> Any:
        return vars(self.owner)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.owner, key, value)


class _Attributes(_View):
    """The attributes of an object with ``__slots__``."""

    def __getitem__(self, key: str) -> Any:
        return getattr(self.owner, key, None)

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self.owner, key, value)


class Reachable:
    """The slots and the containers that ``roots`` lead to, without entering those to ``skip``.

    The code of an installed library holds none of a user's state, and a walk through it would cost
    more than a step. So only its objects are entered, unless the model itself comes from it.
    """

    def __init__(self, roots: Iterable[Any], skip: Callable[[Slot], bool] | None = None) -> None:
        #: Each place that holds a value and could be given another.
        self.slots: list[Slot] = []
        #: The slots for which ``skip`` was true.
        self.skipped: list[Slot] = []
        #: The dicts, lists, deques and sets.
        self.containers: list[Any] = []
        #: The global and attribute names in the user's own functions among them.
        self.names: set[str] = set()
        seen: dict[int, Any] = {}
        pending = deque(roots)
        self._own_packages = set(_packages(list(pending))) - _FRAMEWORKS
        while pending and len(self.slots) < _MAX_SLOTS:
            item = pending.popleft()
            if _is_opaque(type(item)) or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, _CONTAINERS):
                self.containers.append(item)
                if not item:  # as most of a module's dicts are
                    continue
            if isinstance(item, types.FunctionType) and self._is_users(item.__module__):
                self.names |= _names(item.__code__) | set(item.__code__.co_freevars)
            for slot in _slots(item, self._is_users):
                if skip and skip(slot):
                    self.skipped.append(slot)
                else:
                    self.slots.append(slot)
                    if not _is_opaque(type(slot.value)):
                        pending.append(slot.value)
            pending += _fixed_parts(item, self._is_users)
        #: False if the walk was cut short.
        self.is_complete = not pending
        #: All that was entered.
        self.objects = list(seen.values())

    @classmethod
    def of(cls, roots: Any) -> "Reachable":
        """The walk from ``roots``, unless they are the result of one already."""
        return roots if isinstance(roots, cls) else cls([roots])

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        return package in self._own_packages or not _is_installed(package)


class Changes:
    """Tells quickly what has changed among the slots and containers since they were found."""

    def __init__(self, reachable: Reachable) -> None:
        self._slots, self._containers = reachable.slots, reachable.containers
        self._columns = [[slot[column] for slot in self._slots] for column in range(3)]
        self._lengths = list(map(len, self._containers))

    def changed(self) -> list[Slot]:
        """The slots that hold another object now, other than an equal number or string."""
        containers, keys, values = self._columns
        with suppress(LookupError, ValueError):  # a slot is gone, which the slow way below finds
            if all(map(is_, map(getitem, containers, keys), values)):
                return []
        changed = [slot for slot in self._slots if not slot.holds()]
        if not changed:
            self._columns[2] = [slot.now() for slot in self._slots]
        return changed

    def resized(self) -> list[tuple[Any, int]]:
        """The containers whose length has changed, with the length that they had."""
        if list(map(len, self._containers)) == self._lengths:
            return []
        pairs = zip(self._containers, self._lengths, strict=True)
        return [(container, length) for container, length in pairs if len(container) != length]

    def added(self) -> list[Slot]:
        """The slots at the end of the containers that have grown."""
        added = []
        for container, old_length in self.resized():
            if not isinstance(container, set):
                keys = list(container) if isinstance(container, dict) else range(len(container))
                added += [Slot(container, key, None) for key in keys[old_length:]]
        return added


# The cache is bounded, since a model may make new classes in each run.
_is_opaque: Callable[[type], bool] = functools.lru_cache(1024)(lambda cls: issubclass(cls, _OPAQUE))


def has_slots(container: Any) -> bool:
    """Whether the walk looks at this container's items one by one."""
    return not isinstance(container, set) and len(container) <= _MAX_ITEMS


@functools.cache
def _is_installed(package: str) -> bool:
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return True
    module = sys.modules.get(package)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return package != "__main__" and path.startswith(_INSTALLED)


def _packages(root: Any) -> Iterator[str]:
    """The packages in which the models and guides among the roots were written."""
    if isinstance(root, functools.partial):
        root = [root.func, *root.args]
    if isinstance(root, list | tuple):
        for item in root[:_PARTS_OF_A_CALL]:
            yield from _packages(item)
    elif callable(root):
        yield (getattr(root, "__module__", None) or "").partition(".")[0]


def _slots(item: Any, is_users: Callable[[Any], bool]) -> Iterator[Slot]:
    """The slots of one object.

    :param is_users: Tells by a module's name whether its code is the user's own.
    """
    if isinstance(item, dict) and has_slots(item):
        yield from [Slot(item, k, value) for k, value in list(item.items()) if not _is_origin(k)]
    elif isinstance(item, list | deque) and has_slots(item):
        yield from (Slot(item, key, value) for key, value in enumerate(list(item)))
    elif isinstance(item, type) and is_users(item.__module__):
        names = (name for name in vars(item) if name == "__call__" or not name.startswith("__"))
        yield from (Slot(_Class(item), name, vars(item)[name]) for name in names)
    elif isinstance(item, types.FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            slot = Slot(_Cell(cell), name, None)
            yield slot._replace(value=slot.now())
        if is_users(item.__globals__.get("__name__")):
            yield from _globals(item.__globals__, _names(item.__code__), depth=_MODULE_DEPTH)
    elif hasattr(type(item), "__slots__"):
        view = _Attributes(item)
        for owner in (c for c in type(item).__mro__ if is_users(c.__module__)):
            members = (n for n, v in vars(owner).items() if type(v) is types.MemberDescriptorType)
            yield from (Slot(view, name, view[name]) for name in members)


def _globals(namespace: dict[str, Any], names: set[str], depth: int) -> Iterator[Slot]:
    """The slots of those globals that code with these ``names`` may read."""
    for name in names & namespace.keys():
        value = namespace[name]
        if not isinstance(value, types.ModuleType):
            yield Slot(namespace, name, value)
        elif depth and _may_hold_settings(value.__name__):  # `config.beta`
            yield from _globals(vars(value), names, depth - 1)


def _is_origin(key: Any) -> bool:
    return type(key) is str and key == ORIGIN_ATTRIBUTE


def _may_hold_settings(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or not _is_installed(package)


def _names(code: types.CodeType) -> set[str]:
    """The global and attribute names that the code uses, in its inner functions too."""
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)


def _fixed_parts(item: Any, is_users: Callable[[Any], bool]) -> list[Any]:
    """What ``item`` holds in places that cannot be given another value, such as a tuple's items."""
    if isinstance(item, tuple):
        return list(item[:_MAX_ITEMS])
    if isinstance(item, types.FunctionType):
        return [item.__defaults__, item.__kwdefaults__]
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, type):
        return list(item.__bases__) if is_users(item.__module__) else []
    if isinstance(item, types.ModuleType) or hasattr(type(item), "__array__"):
        return []
    return [getattr(item, "__dict__", None), type(item)]
