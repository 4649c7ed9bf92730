"""Makes the linear layers of a network Bayesian.

:func:`to_bayesian` changes a module in two ways. Each chosen layer becomes a
:class:`BayesianLinear`, which holds the means and the log scales of its weights. The module's
``forward`` becomes a :class:`BayesianNetwork`, which keeps a :class:`_Run` for each run of the
model, so that a layer which is called twice has the same weights and adds its KL only once.

``guides/mirror.py`` keeps the parameters in step with Pyro's store, and ``engines/output_draws.py``
decides which layers may draw their outputs in place of their weights.
"""

import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn
from torch.nn.functional import linear

from pyro_pac2m._runtime.arguments import checked_names, checked_number
from pyro_pac2m._runtime.autograd import is_in_backward, is_in_function
from pyro_pac2m._runtime.pyro_runtime import HANDLERS, averages_particles
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.engines.output_draws import OutputDraws
from pyro_pac2m.guides.mirror import mirror, take_loaded
from pyro_pac2m.points.sites import PARTICLE_PLATE

Module = TypeVar("Module", bound=nn.Module)

#: The scales start at this share of the weights' size, so the network starts close to what it was.
_START_SHARE = 0.02
#: With fewer inputs or outputs than this and than rows, a layer's weights are the cheaper draw.
_WIDE = 100
#: The name of the plate that Pyro's ``Predictive(parallel=True)`` puts around a model.
_PREDICTIVE_PLATE = "_num_predictive_samples"
#: For each trace, or outside a model each thread, each network's :class:`_Run`.
_RUNS: WeakKeyDictionary[Any, dict[Any, "_Run"]] = WeakKeyDictionary()


def to_bayesian(
    module: Module,
    layers: Iterable[str] | None = None,
    *,
    prior_scale: float = 1.0,
    init_scale: float | None = None,
    name: str | None = None,
) -> Module:
    """Give each weight and bias of the linear layers a normal posterior, in place.

    The module is then its own guide. Called in a model, it draws its weights, also under
    ``eval()``, adds their KL divergence to the loss, and registers its trainable parameters.
    Where that leaves the expected loss as it is, this package's losses draw a layer's outputs
    instead (Kingma, Salimans and Welling 2015), which makes particles cheap.

    >>> import torch
    >>> from pyro_pac2m import to_bayesian
    >>> net = to_bayesian(torch.nn.Sequential(torch.nn.Linear(4, 3)))
    >>> x = torch.ones(2, 4)
    >>> torch.equal(net(x), net(x))
    False

    :param layers: Names from ``module.named_modules()``, each of a linear layer or of a part that
        holds some. By default all linear layers that are not frozen. A frozen layer that is
        named keeps its weights as the means, and only its spread is trained.
    :param prior_scale: The standard deviation of the normal prior, whose mean is zero.
    :param init_scale: The posterior's standard deviation at the start, around the present values.
        By default 2% of the root mean square of the weights that read the same input, so the
        inputs' units do not matter.
    :param name: What its parameters' names in the store begin with. By default ``to_bayesian``,
        or if another network is there, ``to_bayesian_2`` and so on.
    :return: The module.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an instance of torch.nn.Module, not {module!r}.")
    prior_scale = _checked_scale("prior_scale", prior_scale)
    init_scale = None if init_scale is None else _checked_scale("init_scale", init_scale)
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be None or a string that is not empty, not {name!r}.")
    chosen = _chosen(module, checked_names("layers", layers))
    network = BayesianNetwork(module, name)
    for path, layer in chosen.items():
        _split_parameters(layer, init_scale)
        plain = _plain_class(layer)
        layer.__class__ = _bayesian_class(plain)
        vars(layer).update(network=network, name=path, prior_scale=prior_scale, plain_class=plain)
    # The new forward comes first, so that pickle meets it before any parameter.
    module.__dict__ = {"forward": network, **vars(module)}
    network.catch_up()
    return module


def _split_parameters(layer: nn.Linear, init_scale: float | None) -> None:
    """Replace ``weight`` with ``weight_loc`` and ``weight_log_scale``, and ``bias`` likewise."""
    scales = _START_SHARE * _input_sizes(layer)
    if init_scale is not None:
        scales = torch.full_like(scales, init_scale)
    log_scales = scales.log()
    starts = {"weight": log_scales[: layer.in_features], "bias": log_scales[-1]}
    for part, start in starts.items():
        loc = getattr(layer, part)  # None for a layer without a bias
        log_scale = None if loc is None else nn.Parameter(torch.empty_like(loc).copy_(start))
        delattr(layer, part)
        layer.register_parameter(f"{part}_loc", loc)
        layer.register_parameter(f"{part}_log_scale", log_scale)


def _plain_class(layer: nn.Linear) -> Any:
    """Return the layer's class, or for a ``PyroModule[nn.Linear]`` the class in the brackets."""
    return next(cls for cls in type(layer).__mro__ if not issubclass(cls, PyroModule))


@cache
def _bayesian_class(plain: type) -> Any:
    """Return the class for a converted layer, which keeps the methods of a subclass of Linear."""
    if plain is nn.Linear:
        return BayesianLinear
    return type("BayesianLinear", (BayesianLinear, plain), {"__module__": __name__})


def _input_sizes(layer: nn.Linear) -> Tensor:
    """Return the root mean square of each input's weights, and then of the bias if there is one.

    A size of zero would have no logarithm, so it is raised to the smallest of the others.
    """
    parts = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    columns = torch.column_stack(parts).detach().cpu().double()
    sizes = columns.square().mean(0).sqrt()
    usual_start = layer.in_features**-0.5  # the bound of torch's own first weights
    smallest = min(sizes[sizes > 0].tolist(), default=usual_start)
    return sizes.clamp(min=smallest)


def _checked_scale(name: str, value: Any) -> float:
    if checked_number(name, value) <= 0:
        raise ValueError(f"{name} must be above zero, not {value!r}.")
    return float(value)


def _chosen(module: nn.Module, names: tuple[str, ...] | None) -> dict[str, Any]:
    """Return the layers to convert, by their names in the module.

    Whatever cannot be converted is refused here, before anything has been changed.

    :param names: The user's ``layers``.
    """
    if "forward" in vars(module) or any(isinstance(m, BayesianLinear) for m in module.modules()):
        raise ValueError(
            "This module has been converted already, in whole or in part, or its forward has been "
            "replaced. Name all its Bayesian layers in one call of to_bayesian. Convert a new "
            "head by itself, as in net.head = to_bayesian(torch.nn.Linear(...))."
        )
    parts = dict(module.named_modules(remove_duplicate=False))
    linears = {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear)}
    if not linears:
        raise ValueError("The module holds no torch.nn.Linear. Use PyroSample for other layers.")
    wanted: set[nn.Module] = set()
    for name in names or [""]:  # the empty name is the whole module's
        inside = set(parts[name].modules() if name in parts else ())
        if inside.isdisjoint(linears.values()):
            raise ValueError(
                f"layers names '{name}', but the module has no linear layer there. Choose from "
                f"{list(linears)}."
            )
        wanted |= inside
    chosen = {n: m for n, m in linears.items() if m in wanted and (names or _is_trained(m))}
    if not chosen:
        raise ValueError(
            "All the module's linear layers are frozen. To keep their weights and train only "
            f"their spread, name them, as in layers={list(linears)}."
        )
    # A parameter that two layers share is in this list twice.
    all_params = [p for m in module.modules() for p in m.parameters(recurse=False)]
    for name, layer in chosen.items():
        if obstacle := _obstacle(layer, all_params):
            cure = " To leave it out, name the others in layers." if name else ""
            raise ValueError(f"The layer '{name or type(layer).__name__}' {obstacle}.{cure}")
    return chosen


def _obstacle(layer: nn.Linear, all_params: list[nn.Parameter]) -> str | None:
    """Say why the layer cannot be converted, as the end of a sentence, or None if it can."""
    own = dict(layer.named_parameters(recurse=False))
    is_plain = type(layer).forward is nn.Linear.forward and "weight" in own
    if not is_plain or ("bias" not in own and layer.bias is not None):
        return "has its own forward, or weights that are no plain parameters"
    if isinstance(layer, PyroModule) and type(layer) is not PyroModule[_plain_class(layer)]:
        return "is a PyroModule of your own, whose methods it would lose"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "has no weights until the module has been called once"
    if any(param.is_meta for param in own.values()):
        return "is on the meta device, so load its weights first"
    if layer.in_features == 0:
        return "has no inputs"
    if any(sum(param is other for other in all_params) > 1 for param in own.values()):
        return "shares a parameter with another layer"
    return None


def _is_trained(layer: nn.Module) -> bool:
    """Say whether some parameter of the layer is not frozen."""
    return any(param.requires_grad for param in layer.parameters())


@dataclass
class _Run:
    """What a network keeps during one run of the model."""

    #: Its name in the store, or None outside a model.
    prefix: str | None
    #: Which of its parts are in training mode. A layer may draw its outputs only in some modes,
    #: since a batch norm mixes the rows in one mode and not in the other.
    modes: Hashable
    #: Whether a batch norm is in training mode, and so takes the rows' mean from each row.
    centres_rows: bool
    #: The weight and bias of each layer that has been used, or None if it drew its outputs.
    drawn: dict[nn.Module, list[Any] | None] = field(default_factory=dict)
    #: Under a batch norm, each row's sign, by the number of rows.
    signs: dict[int, Tensor] = field(default_factory=dict)


class BayesianNetwork(Stored):
    """Takes the place of a converted module's ``forward``, and calls that inside a run.

    :param name: The user's name for the network in Pyro's store, or None for the default.
    """

    def __init__(self, module: nn.Module, name: str | None) -> None:
        self.module, self.name = module, name
        self.hook = module.register_load_state_dict_pre_hook(self.catch_up)

    @property
    def __wrapped__(self) -> Any:
        """The module's own ``forward``. Under this name, ``inspect.signature`` finds it too."""
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.run():
            return self.__wrapped__(*args, **kwargs)

    def catch_up(self, *_: Any) -> None:
        """Copy in any values that the user has loaded into Pyro's store for this network.

        It runs before ``load_state_dict`` too, or those older values would later replace the new.
        """
        with suppress(ValueError):  # the store does not fit, which the network's next call reports
            take_loaded(self)

    @contextmanager
    def run(self) -> Iterator[_Run]:
        """Give the network's present run, and begin one if there is none.

        A run lasts as long as the model's trace or, if there is none, as this ``with`` block.
        """
        # SVI also has a tracer that only collects parameters. It spans all the runs of a step.
        tracers = [h for h in HANDLERS if isinstance(h, TraceMessenger)]
        traces = [tracer.trace for tracer in tracers if not tracer.param_only]
        owner = traces[-1] if traces else threading.current_thread()
        runs = _RUNS.setdefault(owner, {})
        if self in runs:
            yield runs[self]
            return
        _check_surroundings(is_traced=bool(traces))
        prefix = take_loaded(self)
        if any(run.prefix == prefix for run in runs.values()):
            raise ValueError(f"Two networks are named '{prefix}'. Give each a name of its own.")
        if tracers:
            mirror(self.module, prefix)
        parts = list(self.module.modules())
        modes = tuple(m.training for m in parts)
        centres = any(m.training and getattr(m, "track_running_stats", False) for m in parts)
        try:
            runs[self] = _Run(prefix if traces else None, modes, centres)
            yield runs[self]
        finally:
            if not traces:
                runs.pop(self, None)

    def _stored_state(self) -> dict[str, Any]:
        for param in self.module.parameters():
            vars(param).pop("unconstrained", None)  # a weak reference, left by pyro.param
        return vars(self)


def _check_surroundings(is_traced: bool) -> None:
    """Refuse a run in which one draw of the weights would give a wrong answer."""
    # A checkpoint shows in a model as an autograd function, or later by running again in backward.
    is_in_checkpoint = is_in_function() if is_traced else is_in_backward()
    if is_in_checkpoint:
        raise ValueError(
            "A Bayesian layer lies inside torch.utils.checkpoint, which would draw its weights "
            "again and lose its KL. Leave it out of the checkpoint or out of to_bayesian's layers. "
            "This package's losses can save memory with particle_chunk."
        )
    sizes = {h.name: h.size for h in HANDLERS if isinstance(h, PlateMessenger)}
    if _PREDICTIVE_PLATE in sizes:
        raise ValueError(
            "Under Predictive(parallel=True), all draws would share the weights of a network "
            "from to_bayesian. Use pyro_pac2m.predict, or parallel=False."
        )
    if sizes.get(PARTICLE_PLATE, 1) > 1 and not averages_particles():
        raise ValueError(
            "This loss compares its particles, but under vectorize_particles=True they would "
            "share the weights of a network from to_bayesian. Leave vectorize_particles out."
        )


class BayesianLinear(Stored, nn.Linear):
    """A linear layer whose ``weight`` and ``bias`` are drawn once in each run.

    It has no constructor of its own, because :func:`to_bayesian` changes the class of a layer that
    exists. Reading ``weight`` or ``bias`` gives a draw. The means are ``weight_loc`` and
    ``bias_loc``.
    """

    network: BayesianNetwork
    #: Its name in the network's module, which is empty if it is that module.
    name: str
    prior_scale: float
    #: The class that it had before it was converted.
    plain_class: type
    weight_loc: Tensor
    weight_log_scale: Tensor
    bias_loc: Tensor | None
    bias_log_scale: Tensor | None

    weight = property(lambda self: self._lend()[0])
    bias = property(lambda self: self._lend()[1])

    def forward(self, input: Tensor) -> Tensor:
        """Apply this run's draw of the weights or, where that is allowed, draw the outputs."""
        output_draws = OutputDraws.active()
        with self.network.run() as run:
            key = (self, run.modes)
            if self not in run.drawn and self._gains_by_outputs(input) and output_draws.allows(key):
                run.drawn[self] = None
                return self._draw_outputs(input, run)
            output = linear(input, *self._draw(run))
            if run.centres_rows and input.dim() > 1:
                output = self._flipped(input, output, run)
            output_draws.note(key, output)
            return output

    def _gains_by_outputs(self, input: Tensor) -> bool:
        """Say whether drawing the outputs is cheaper than drawing the weights, and as exact."""
        rows = input.numel() // self.in_features
        is_wide = min(self.weight_loc.shape) >= min(rows, _WIDE)
        return rows > 1 and is_wide and not _is_half(input)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, prior_scale={self.prior_scale:g}"

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__class__ = _bayesian_class(self.plain_class)

    def _replicate_for_data_parallel(self) -> NoReturn:
        """A replica would call the original's ``forward``, from a thread of its own."""
        raise ValueError(
            "nn.DataParallel cannot copy a network from to_bayesian to several devices, since its "
            "threads would mix up the sites of one Pyro model. To train on several devices, wrap "
            "loss(model, guide) in DistributedDataParallel. To serve the mean weights, use "
            "nn.DataParallel(to_torch(net))."
        )

    def _flipped(self, input: Tensor, output: Tensor, run: _Run) -> Tensor:
        """A batch norm cancels the noise that all rows share, so training would not see it.

        So a random half of the rows get the mirror image of the draw, which is as likely.
        """
        mean, rows = linear(input, self.weight_loc, self.bias_loc), len(input)
        if rows not in run.signs:
            run.signs[rows] = _signs(mean.new_empty(rows))
        return mean + run.signs[rows].view(-1, *[1] * (mean.dim() - 1)) * (output - mean)

    def _lend(self) -> list[Any]:
        """Give this run's weight and bias to code that reads them directly, as attention does."""
        with self.network.run() as run:
            OutputDraws.active().note((self, run.modes), None)
            return self._draw(run)

    def _draw(self, run: _Run) -> list[Any]:
        """Return this run's weight and its bias or None. The first call draws, and adds the KL."""
        if self not in run.drawn:
            parts = self._parts()
            scales = [log_scale.exp() for _, log_scale in parts]
            self._add_kl([scale.square() for scale in scales], run)
            pairs = zip(parts, scales, strict=True)
            run.drawn[self] = [loc + scale * torch.randn_like(loc) for (loc, _), scale in pairs]
        if (drawn := run.drawn[self]) is None:  # the runner then chooses again
            raise RuntimeError(f"the layer '{self.name}' is now used more than once")
        return [drawn[0], None] if self.bias_loc is None else drawn

    def _draw_outputs(self, input: Tensor, run: _Run) -> Tensor:
        """Draw the outputs with the mean and variance that the weights give, and add the KL."""
        variances = [(2 * log_scale).exp_() for _, log_scale in self._parts()]
        self._add_kl(variances, run)
        mean = linear(input, self.weight_loc, self.bias_loc)
        # The root's slope is infinite at zero, which a row of zeros would give without a bias.
        tiny = torch.finfo(mean.dtype).tiny
        floor = tiny if self.bias_loc is None else tiny + variances[1]
        spread = linear(input * input, variances[0]).add_(floor).sqrt_()
        # With a sign of its own, each row's noise is standard normal and uncorrelated with the
        # others', for far fewer random numbers.
        noise = _signs(mean[..., :1]) * torch.randn_like(mean.new_empty(self.out_features))
        return (spread * noise).add_(mean)

    def _parts(self) -> list[tuple[Any, Any]]:
        """Return the mean and the log scale of the weight, and of the bias if there is one."""
        weight = (self.weight_loc, self.weight_log_scale)
        bias = (self.bias_loc, self.bias_log_scale)
        return [weight] if self.bias_loc is None else [weight, bias]

    def _add_kl(self, variances: list[Tensor], run: _Run) -> None:
        """Add the exact KL divergence from the prior to the model, as a factor.

        :param variances: Those of each of :meth:`_parts`, which the caller has at hand.
        """
        if run.prefix is None:  # outside a model there is no loss to add it to
            return
        kl: Any = 0.0
        for (loc, log_scale), variance in zip(self._parts(), variances, strict=True):
            squares = (loc * loc).sum() + variance.sum()
            constant = loc.numel() * (math.log(self.prior_scale) - 0.5)
            kl = kl + squares / (2 * self.prior_scale**2) - log_scale.sum() + constant
        name = ".".join(part for part in (run.prefix, self.name, "kl") if part)
        factor = dist.Unit(-kl)
        # As pyro.factor, with a note that the draws which follow are the same for all batches.
        infer: Any = {"is_auxiliary": True, "shared_noise": True}
        with block_messengers(_is_for_rows):
            pyro.sample(name, factor, obs=factor.sample(), infer=infer)


def _signs(like: Tensor) -> Tensor:
    """Return a random 1 or -1 for each element of ``like``."""
    return (torch.rand_like(like) < 0.5).to(like.dtype) * 2 - 1


def _is_for_rows(handler: Messenger) -> bool:
    """Whether it would repeat or weigh a site for each row, where the weights exist only once."""
    if isinstance(handler, MaskMessenger | ScaleMessenger):
        value = handler.mask if isinstance(handler, MaskMessenger) else handler.scale
        return isinstance(value, Tensor) and value.dim() > 0
    return isinstance(handler, PlateMessenger) and handler.name != PARTICLE_PLATE


def _is_half(tensor: Tensor) -> bool:
    """Say whether a layer would compute in float16, where small variances round to zero."""
    device = tensor.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return (torch.get_autocast_dtype(device) if casts else tensor.dtype) is torch.float16
