"""A sample site of a trace, reduced to what the loss needs."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions.util import detach, is_identically_zero, scale_and_mask
from torch import Tensor

from pyro_pac2m._runtime.pyro_runtime import ENUMERATED_BY_DIM, ENUMERATION_DIM
from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.distributions import core, factorise, joint_mask, own_mask, widen
from pyro_pac2m.points.plates import Plate, Plates

#: The name of the plate that holds the particles, which is that of Pyro's own losses.
PARTICLE_PLATE = "num_particles_vectorized"
#: What ``obs_mask`` adds to a site's name for the values that it imputes.
_IMPUTED = "_unobserved"
#: Among such a site's ``extras``: its log-prob, with a gradient through the value alone.
FIXED_DENSITY = "fixed_density"

_MIXTURES = (torch.distributions.MixtureSameFamily, dist.MixtureOfDiagNormals, dist.DiscreteHMM)

#: Gives a run's tensor, with this many event dims, a leading particle dim (of size 1 if shared).
Lift = Callable[[Tensor, int], Tensor]
#: Given a message, its distribution and whether it is the guide's: a quicker log-prob, or None.
Shortcut = Callable[[Any, Any, bool], Tensor | None]


class Kind(enum.Enum):
    """What a sample statement is, whatever role it then gets."""

    #: Drawn, by the guide or from its prior.
    LATENT = enum.auto()
    #: A discrete latent of the model that takes all its values at once, to be summed out.
    ENUMERATED = enum.auto()
    #: Given a value with ``obs=``.
    OBSERVED = enum.auto()
    #: A ``pyro.factor``.
    FACTOR = enum.auto()
    #: An observed Delta or a summed-out prior: never data, but it may carry a density.
    DENSITY = enum.auto()


@dataclass
class Site:
    """One ``pyro.sample`` statement of the guide or the model, for all the particles of a run.

    Every tensor has the particles on dim 0, with size 1 if they agree, and then Pyro's batch dims.
    """

    name: str
    in_guide: bool
    kind: Kind
    plates: Plates
    #: Masked but not scaled. None where the site has no density.
    log_prob: Tensor | None = None
    scale: Tensor | float = 1.0
    #: Where the site is not masked, in the shape of ``log_prob``. None means everywhere.
    present: Tensor | None = None
    #: The observed value, and whether it or its mask differs between particles.
    value: Tensor | None = None
    varies: bool = False
    #: The value's shape without the particle dim and the event dims.
    value_shape: torch.Size | None = None
    #: Pyro's own record of the plates, which a site without a density has too.
    frames: Sequence[Any] = ()
    #: The numbers of batch and event dims of the site's distribution.
    batch_dims: int = 0
    event_dims: int = 0
    #: The shape of one run's value.
    shape: tuple[int, ...] = ()
    #: Whether its distribution is a Delta.
    is_point_mass: bool = False
    #: Whether its distribution sums over components or hidden states by itself.
    is_mixture: bool = False
    #: In a forecast: whether the run on the past had this site too.
    has_past: bool = False
    #: Whether a reparameteriser or ``obs_mask`` made it, for the next site that is not nested.
    is_nested: bool = False
    #: Pyro's score parts, for a guide site that is not fully reparameterised.
    score_function: Tensor | None = None
    entropy_term: Tensor | None = None
    #: The enumerated variables on the leading batch dims of size over 1, from the left.
    enum_ids: tuple[int, ...] = ()
    #: If this site is a sum over enumerated variables: the names of the sites that it replaces.
    summed_sites: tuple[str, ...] = ()
    #: Why this site cannot serve as data, if its shape is not the one that its plates declare.
    shape_fault: str | None = None
    #: What a trace maker keeps beside the density, such as draws from the site's distribution.
    extras: dict[str, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of elements of one run's value."""
        return math.prod(self.shape)

    @property
    def is_data(self) -> bool:
        """Whether it counts as data unless ``data_sites`` says otherwise."""
        is_plated_factor = self.kind is Kind.FACTOR and bool(self.plates)
        return not self.in_guide and (self.kind is Kind.OBSERVED or is_plated_factor)

    def scaled(self, tensor: Tensor | None = None) -> Tensor:
        """``tensor`` (by default the log-prob) times the site's scale."""
        tensor = self.log_prob if tensor is None else tensor
        assert tensor is not None
        return scale_and_mask(tensor, self.scale)


def read_site(message: Any, in_guide: bool, lift: Lift, shortcut: Shortcut | None = None) -> Site:
    """Compute a traced site's log-prob, and keep it with the site's plates, scale and mask.

    :param message: The site's node in the guide's trace if ``in_guide``, and else in the model's.
    :param lift: Brings the engine's particle dim to the front of a tensor.
    :param shortcut: The engine's quicker way to some log-probs.
    """
    site, value = _without_density(message, in_guide), message["value"]
    if site.kind is Kind.DENSITY and own_mask(message["fn"], value) is False:
        return site  # as pyro.deterministic makes
    enum_dims = {} if in_guide else message["infer"].get(ENUMERATED_BY_DIM, {})
    fn, mask, scale, freed = cells = _cells(site, message, enum_dims)

    unmasked = shortcut(message, fn, in_guide) if shortcut else None
    score_function = entropy_term = None
    if unmasked is None:
        unmasked, score_function, entropy_term = _score_parts(message, fn, in_guide)
    if not unmasked.is_floating_point():  # as a factor's may be
        unmasked = unmasked.to(torch.get_default_dtype())
    log_prob = unmasked if mask is True else scale_and_mask(unmasked, mask=mask)
    if isinstance(scale, Tensor):
        log_prob, scale = torch.broadcast_tensors(log_prob, scale.to(log_prob))
    plate_dims = max([0, *(-frame.dim for frame in site.frames if frame.dim is not None)])

    def lifted(tensor: Tensor) -> Tensor:
        """With the particles first, and after them at least a dim for each plate."""
        tensor = lift(tensor, freed)
        missing = plate_dims + 1 - tensor.dim()
        return tensor[(slice(None),) + (None,) * missing] if missing > 0 else tensor

    site.log_prob = lifted(log_prob)
    site.scale = lifted(scale) if isinstance(scale, Tensor) else float(scale)
    site.plates = tuple(_plate(frame, site.log_prob) for frame in site.frames)
    if enum_dims and not freed:
        used = [d for d in sorted(enum_dims) if -d <= log_prob.dim() and log_prob.shape[d] > 1]
        site.enum_ids = tuple(enum_dims[d] for d in used)
    is_imputed = site.kind is Kind.LATENT and site.is_nested and site.name.endswith(_IMPUTED)
    if is_imputed and not in_guide:
        site.extras[FIXED_DENSITY] = lifted(scale_and_mask(detach(fn).log_prob(value), mask=mask))
    if score_function is not None:
        site.score_function = lifted(score_function)
    if entropy_term is not None:
        site.entropy_term = lifted(scale_and_mask(entropy_term, mask=mask).expand(log_prob.shape))
    if not in_guide and site.kind in (Kind.OBSERVED, Kind.FACTOR):
        _add_data(site, value, cells, lift, lambda present: lifted(present.expand(log_prob.shape)))
    return site


class _Cells(NamedTuple):
    """A site's distribution, mask and scale, after so many event dims have become batch dims."""

    fn: Any
    mask: Any
    scale: Any
    #: The number of those dims.
    freed: int = 0


def _without_density(message: Any, in_guide: bool) -> Site:
    """What is known of a site without its density."""
    fn, value = message["fn"], message["value"]
    inner = core(fn)
    return Site(
        message["name"],
        in_guide,
        _kind(message, in_guide),
        plates=(),
        frames=[frame for frame in message["cond_indep_stack"] if frame.name != PARTICLE_PLATE],
        batch_dims=len(getattr(fn, "batch_shape", ())),
        event_dims=len(getattr(fn, "event_shape", ())),
        shape=value.shape if isinstance(value, Tensor) else (),
        is_point_mass=isinstance(inner, dist.Delta),
        is_mixture=isinstance(inner, _MIXTURES),
        is_nested=message.get("is_nested", False),
    )


def _cells(site: Site, message: Any, enum_dims: dict[int, int]) -> _Cells:
    """The site's distribution by cell. Outside any plate, each independent element is a cell."""
    fn, mask, scale = message["fn"], message["mask"], message["scale"]
    if mask is None or site.kind is Kind.ENUMERATED:  # a masked variable must still sum to one
        mask = True
    if (
        site.kind is not Kind.OBSERVED
        or site.in_guide
        or site.frames
        or _reads_enumerated(enum_dims, fn)
    ):
        return _Cells(fn, mask, scale)
    fn, freed = factorise(fn)
    return _Cells(fn, widen(mask, freed), widen(scale, freed), freed)


def _add_data(
    site: Site, value: Any, cells: _Cells, lift: Lift, as_log_prob: Callable[[Tensor], Tensor]
) -> None:
    """Note where the site is not masked, and what it observes.

    :param as_log_prob: Gives a tensor the shape of ``site.log_prob``.
    """
    assert site.log_prob is not None
    if (present := joint_mask(cells.mask, own_mask(cells.fn, value))) is not True:
        present = torch.as_tensor(present, device=site.log_prob.device)
        site.present, site.varies = as_log_prob(present), len(lift(present, cells.freed)) > 1
    if site.kind is Kind.OBSERVED and isinstance(value, Tensor):
        event_dims = len(getattr(cells.fn, "event_shape", ()))
        site.value = lift(value, cells.freed + event_dims)
        site.varies |= len(site.value) > 1
        site.value_shape = site.value.shape[1 : max(1, site.value.dim() - event_dims)]
    site.shape_fault = _shape_fault(site)


def nested_sites_of(name: str, sites: Sequence[Site]) -> list[Site]:
    """The model's sites to which a reparameteriser or ``obs_mask`` has moved the site ``name``."""
    nested: list[Site] = []
    for site in (site for site in sites if not site.in_guide):
        if site.name == name:
            return nested if site.kind is Kind.DENSITY and not site.is_nested else []
        nested = [*nested, site] if site.is_nested else []
    return []


def _kind(message: Any, in_guide: bool) -> Kind:
    if not message["is_observed"]:
        enumerated = not in_guide and message["infer"].get(ENUMERATION_DIM) is not None
        return Kind.ENUMERATED if enumerated else Kind.LATENT
    inner = core(message["fn"])
    if isinstance(inner, dist.Unit):
        return Kind.FACTOR
    return Kind.DENSITY if isinstance(inner, dist.Delta) else Kind.OBSERVED


def _reads_enumerated(enum_dims: dict[int, int], fn: Any) -> bool:
    """Whether the distribution depends on any of the enumerated variables on these dims."""
    shape = getattr(fn, "batch_shape", ())
    return any(-dim <= len(shape) and shape[dim] > 1 for dim in enum_dims)


def _score_parts(
    message: Any, fn: Any, in_guide: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The log-prob; then, unless the site is reparameterised, its score and entropy terms."""
    value, args, kwargs = message["value"], message["args"], message["kwargs"]
    if in_guide and type(fn) is dist.Delta and message.get("drawn_from_fn"):
        return fn.log_density, None, None  # spares autoguides a comparison of each value to itself
    try:
        if not in_guide:
            return _log_prob(fn, value, args, kwargs), None, None
        log_prob, score, entropy = fn.score_parts(value, *args, **kwargs)
    except ValueError as error:
        raise ValueError(
            f"Error while computing log_prob at site '{message['name']}':\n{error}"
        ) from error
    if is_identically_zero(score):
        return log_prob, None, None
    return log_prob, score, None if is_identically_zero(entropy) else entropy


def _log_prob(fn: Any, value: Any, args: Any, kwargs: Any) -> Tensor:
    try:
        return tensor_of(fn.log_prob(value, *args, **kwargs))
    except RuntimeError:
        # Some distributions need integers and others floats, and none says which. Any other fault
        # is raised again by the second try.
        if not isinstance(value, Tensor) or value.is_floating_point():
            raise
    return fn.log_prob(value.to(torch.get_default_dtype()), *args, **kwargs)


def aligned(sites: list[Site]) -> list[Site]:
    """The sites, changed in place to lie on one device and have at least single precision.

    Torch lets a scalar on the CPU join tensors on any device, but with a particle dim it is no
    scalar. Autocast's types lose the variance.
    """
    devices = {site.log_prob.device for site in sites if site.log_prob is not None}
    device = max(devices, key=lambda device: device.type != "cpu") if len(devices) > 1 else None
    for site in sites:
        if site.log_prob is not None and site.log_prob.element_size() < torch.float32.itemsize:
            site.log_prob = site.log_prob.float()
        if device is not None:
            tensors = {name: t for name, t in vars(site).items() if isinstance(t, Tensor)}
            vars(site).update({name: tensor.to(device) for name, tensor in tensors.items()})
    return sites


def _plate(frame: Any, log_prob: Tensor) -> Plate:
    """The plate for one of Pyro's frames, with the size that the site's log-prob has there."""
    size = int(frame.size)
    ratio = float(frame.full_size or size) / size
    if frame.dim is None:
        # The counter runs on when one plate object is iterated again.
        return Plate(frame.name, iteration=(frame.counter - 1) % size, ratio=ratio)
    return Plate(frame.name, log_prob.shape[frame.dim], dim=frame.dim, ratio=ratio)


def _shape_fault(site: Site) -> str | None:
    """The message for a log-prob that has a dim by accident, or None if its shape is in order.

    A dim that no plate declares is harmless if the data have it too, and it lies inside the plates.
    """
    assert site.log_prob is not None
    shape, value_shape = site.log_prob.shape, site.value_shape
    declared = [plate.dim for plate in site.plates if plate.dim is not None]
    large = [dim for dim in range(1 - len(shape), 0) if shape[dim] > 1]
    large = large[len(site.enum_ids) :]  # the leading ones hold enumerated variables
    stray = [dim for dim in large if dim not in declared]
    if not stray:
        return None
    repeats_value = value_shape is not None and any(
        -dim > len(value_shape) or value_shape[dim] == 1 for dim in large
    )
    is_left_of_plates = bool(declared) and stray[0] < min(declared)
    if not (repeats_value or is_left_of_plates):
        return None
    observed = "" if value_shape is None else f" for a value of batch shape {tuple(value_shape)}"
    return (
        f"At site '{site.name}', the log-prob has shape {tuple(shape[large[0] :])}{observed}, "
        f"and no plate declares dim {stray[0]}. If that comes from broadcasting, such as an "
        "(n, 1) mean against (n,) data, squeeze the mean. Otherwise declare the dim with "
        "pyro.plate or .to_event()."
    )
