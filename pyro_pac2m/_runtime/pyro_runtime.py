"""The private names of Pyro. It has no public route to any of them, so all are required."""

import copy
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceTailAdaptive_ELBO
from pyro.infer.autoguide.effect import AutoMessenger
from pyro.ops.special import _SafeLog
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions.dirichlet import _Dirichlet

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.interrupts import Scope

#: The active handlers, outermost first.
HANDLERS = _PYRO_STACK
#: Keys of a site's ``infer``: its own enumeration dim, and the variable on each such dim.
ENUMERATION_DIM, ENUMERATED_BY_DIM = "_enumerate_dim", "_dim_to_id"
#: The attribute that names a tensor's dims for ``contract_tensor_tree``.
DIM_NAMES = "_pyro_dims"
#: The autograd function behind Dirichlet's and Beta's draws.
DIRICHLET: Any = _Dirichlet
#: The one behind ``safe_log``, which hidden Markov models use.
SAFE_LOG: Any = _SafeLog


def mask_of(masked_distribution: Any) -> Tensor | bool:
    """The argument of the ``.mask(...)`` that made this distribution."""
    return masked_distribution._mask


def validates(distribution: Any) -> bool:
    """Whether the distribution checks its arguments and values."""
    return distribution._validate_args


def stored_param(name: str) -> Tensor:
    """The store's unconstrained tensor of this name, without the transform of ``pyro.param``."""
    return pyro.get_param_store()._params[name]


def averages_particles() -> bool:
    """Whether the loss that is running is a plain mean over particles. Only the stack shows it."""
    frame: Any = inspect.currentframe()
    while frame is not None and not isinstance(loss := frame.f_locals.get("self"), ELBO):
        frame = frame.f_back
    is_plain = isinstance(loss, Trace_ELBO | TraceEnum_ELBO | TraceGraph_ELBO)
    return is_plain and not isinstance(loss, TraceTailAdaptive_ELBO)


def on_known_sites(guide: Any) -> Any:
    """The guide, or for a messenger guide one that leaves alone the sites that it has not trained.

    Such a guide takes any unobserved site for a latent, also one that is to be predicted.
    """
    if not isinstance(guide, AutoMessenger):
        return guide
    names = [name.removesuffix("_unconstrained") for name, _ in guide.named_parameters()]
    if not names:  # it has never been called, but its parameters may have been loaded
        stored = (name.removeprefix(f"{guide._pyro_name}.") for name in pyro.get_param_store())
        names = [name for name in stored if name.startswith("locs.")]
    # A parameter is named after its site, as in locs.weight.
    known = {name.partition(".")[2] for name in names}
    if not known:
        return guide

    def is_new(msg: Any) -> bool:
        is_latent = msg["type"] == "sample" and not (msg["is_observed"] or site_is_subsample(msg))
        return is_latent and msg["name"] not in known

    restricted = object.__new__(type(guide))
    vars(restricted).update(vars(guide), _model=(pyro.poutine.block(guide.model, is_new),))
    return restricted


def copy_of_autoguide(guide: Any) -> Any:
    """A deep copy of an autoguide, which shares the original's model.

    Pyro's ``__getstate__`` takes the model out of the guide that is copied, so that is undone here.
    """
    parts = [part for part in guide.modules() if "_model" in vars(part)]
    links = [{"_model": part._model, "master": part.master} for part in parts]
    copies: dict[int, Any] = {}
    try:
        twin = copy.deepcopy(guide, copies)
    finally:
        for part, own in zip(parts, links, strict=True):
            vars(part).update(own)
    for part, own in zip(parts, links, strict=True):
        master = own["master"] and weakref.ref(copies[id(own["master"]())])
        vars(copies[id(part)]).update(own, master=master)
    return twin


@contextmanager
def without_sites(guide: Any, names: Collection[str]) -> Iterator[None]:
    """An autoguide, or each in a list of them, does not see these sites while it is set up."""
    parts = [part for part in guide.modules() if "_model" in vars(part)] if names else []
    models = [part._model for part in parts]
    try:
        for part in parts:
            vars(part)["_model"] = (pyro.poutine.block(part.model, hide=list(names)),)
        yield
    finally:
        for part, model in zip(parts, models, strict=True):
            vars(part)["_model"] = model


class BeforeReparam(Messenger):
    """A handler that also sees each site just before a reparameteriser changes it."""

    def before_reparam(self, message: Any) -> None:
        """Called with the site's message as the model wrote it."""

    def _pyro_get_init_messengers(self, msg: Any) -> None:
        # Pyro's ReparamMessenger asks for these, and shows them the site before it changes it.
        listener: Any = Messenger()
        listener._process_message = self.before_reparam
        msg["value"] = [*(msg["value"] or ()), listener]


class UnderVmap(Scope):
    """Replaces an old-style autograd function, which vmap refuses and no mode can see.

    Only calls from inside our own vmap get the substitute, so other threads are not affected.

    :param function: A subclass of ``torch.autograd.Function``.
    :param substitute: It is called with the original ``apply``, and then with the arguments.
    """

    def __init__(self, function: Any, substitute: Callable[..., Tensor]) -> None:
        self._function, self._substitute = function, substitute

    def begin(self) -> None:
        original, substitute = self._function.apply, self._substitute

        def apply(*args: Any) -> Tensor:
            return substitute(original, *args) if vmap.is_active() else original(*args)

        self._function.apply = staticmethod(apply)

    def end(self) -> None:
        if "apply" in vars(self._function):
            del self._function.apply
