"""An autoguide that is a mixture of diagonal normals."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDiagonalNormal, init_to_median
from torch import Tensor, nn
from torch.distributions import biject_to, constraints

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.stored import by_public_name
from pyro_pac2m.engines.noise_table import HasNoiseForm, NoiseForm
from pyro_pac2m.points.distributions import core, factorise, joint_mask, own_mask, widen

_BISECTIONS = 60
# A value invites a spike if it makes up this share of a site's values, and this many.
_TIED_SHARE, _TIED_COUNT = 0.15, 10


class AutoMixture(AutoDiagonalNormal):
    r"""A mixture of diagonal normals with equal weights, in unconstrained space.

    .. math::

        q(z) = \frac{1}{C} \sum_c \mathcal{N}\bigl(z \mid
        \texttt{loc} + \texttt{scale} \cdot u_c,\ \texttt{scale} \cdot e^{t_c}\bigr)

    The offsets :math:`u` and the log widths :math:`t` each sum to zero over the components, and
    the parameter ``components`` holds all but the last of them. Under this package's losses, the
    mixture lets the predictive be skewed, heavy-tailed or of several modes. It suits continuous
    outcomes with many rows for each weight. It also trains under ``Trace_ELBO``.

    >>> import pyro
    >>> def model(y):
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    ...     with pyro.plate("rows", len(y)):
    ...         pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
    >>> guide = AutoMixture(model, num_components=3)
    >>> list(guide(torch.randn(10)))
    ['mean']

    :param num_components: The number of normals.
    :param init_loc_fn: Where the mixture's mean starts.
    :param init_scale: Each component's first scale, and about their first distance from the mean.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        num_components: int = 4,
        *,
        init_loc_fn: Callable[..., Any] = init_to_median,
        init_scale: float = 0.1,
    ) -> None:
        self.num_components = checked_count("num_components", num_components, least=2)
        super().__init__(model, init_loc_fn=init_loc_fn, init_scale=init_scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return *by_public_name(self), self.__getstate__()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        offsets = torch.randn_like(self.loc.expand(self.num_components, -1))
        offsets = (offsets - offsets.mean(0))[:-1]
        self.components = nn.Parameter(torch.stack([offsets, torch.zeros_like(offsets)], 1))
        trace = poutine.block(poutine.trace(self.model).get_trace)(*args, **kwargs)
        for name in trace.observation_nodes:
            _warn_of_ties(trace.nodes[name])

    def _init_loc(self) -> Tensor:
        """Pyro calls this before it makes any parameter, so a refusal leaves none behind."""
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            for frame in site["cond_indep_stack"]:
                if frame.full_size not in (None, frame.size):
                    self.prototype_trace = None  # so that the next call is refused too
                    raise ValueError(
                        f"'{name}' lies in the subsampled plate '{frame.name}', and AutoMixture "
                        "would give every batch the same values. In an AutoGuideList, hide it "
                        "from AutoMixture with poutine.block, and give it to AutoNormal."
                    )
        return super()._init_loc()

    def get_posterior(self, *args: Any, **kwargs: Any) -> "Mixture":
        """The mixture over all the unconstrained latents, as one vector."""
        return self._mixture(self.loc, self.scale)

    def get_base_dist(self) -> "Mixture":
        """The mixture before ``loc`` and ``scale`` are applied."""
        return self._mixture(0.0, 1.0)

    def _mixture(self, loc: Tensor | float, scale: Tensor | float) -> "Mixture":
        free = self.components
        if len(free) != self.num_components - 1:
            raise ValueError(
                f"The stored mixture has {len(free) + 1} components, not {self.num_components}. "
                "Match num_components, or call pyro.clear_param_store()."
            )
        offsets, log_widths = torch.cat([free, -free.sum(0, keepdim=True)]).unbind(1)
        return Mixture(loc + scale * offsets, scale * log_widths.exp())

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each latent's median, taken in unconstrained space. It may lie between two modes."""
        return {name: values[0] for name, values in self.quantiles([0.5]).items()}

    @torch.no_grad()
    def quantiles(
        self, quantiles: Sequence[float] | Tensor, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        """Each latent's quantiles, taken in unconstrained space, along a new first dim."""
        found: dict[str, list[Tensor]] = {}
        for latent in self.get_posterior().quantiles(quantiles):
            for site, value in self._unpack_latent(latent):
                found.setdefault(site["name"], []).append(biject_to(site["fn"].support)(value))
        return {name: torch.stack(values) for name, values in found.items()}


def _warn_of_ties(site: Any) -> None:
    """A component can shrink onto a repeated value, where a density has no upper limit."""
    (fn, freed), value = factorise(site["fn"]), site["value"]
    if isinstance(core(fn), dist.Delta) or not isinstance(value, Tensor) or fn.event_shape:
        return
    try:
        if fn.support.is_discrete:
            return
    except NotImplementedError:
        return
    outer = True if site["mask"] is None else widen(site["mask"], freed)
    mask = torch.as_tensor(joint_mask(outer, own_mask(fn, value)), device=value.device)
    values, counts = value.detach().masked_select(mask).unique(return_counts=True)
    if len(counts) and counts.max() >= max(_TIED_COUNT, _TIED_SHARE * counts.sum()):
        warn(
            f"'{site['name']}' has a continuous likelihood, but {counts.max() / counts.sum():.0%} "
            f"of its values are {values[counts.argmax()]:g}. Under PACmBayes or PAC2Bayes, "
            "AutoMixture can put a spike there, which raises the score and predicts no better. "
            "Use a discrete likelihood, or add uniform noise as wide as the rounding to the values."
        )


class Mixture(dist.TorchDistribution, HasNoiseForm):
    """Equal weights on the rows of ``locs`` and ``scales``, which are ``[components, size]``.

    The weights have no gradient, so a draw within a random component is fully reparameterised.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, locs: Tensor, scales: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.locs, self.scales = locs, scales
        super().__init__(torch.Size(batch_shape), locs.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Mixture":
        return Mixture(self.locs, self.scales, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape, like = (*sample_shape, *self.batch_shape), self.locs
        race = torch.rand((*shape, len(like)), dtype=like.dtype, device=like.device)
        noise = torch.randn((*shape, like.shape[1]), dtype=like.dtype, device=like.device)
        return self.draw(race.argmax(-1, True), noise)

    def noise_form(self) -> NoiseForm:
        """The first of the noise's numbers picks the component, by its quantile."""
        count, size = self.locs.shape

        def value_of(noise: Tensor) -> Tensor:
            component = (count * torch.special.ndtr(noise[..., :1])).floor().clamp(max=count - 1)
            return self.draw(component, noise[..., 1:])

        return NoiseForm(self.locs, (*self.batch_shape, 1 + size), value_of)

    def draw(self, component: Tensor, noise: Tensor) -> Tensor:
        """The value for these standard normal numbers, in the component that ``[..., 1]`` names."""
        # A product rather than an index, whose backward pass is slow under vmap.
        picked = (component == torch.arange(len(self.locs), device=noise.device)).to(noise)
        device = noise.device.type
        has_autocast = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if has_autocast else nullcontext():
            return picked @ self.locs + noise * (picked @ self.scales)

    def log_prob(self, value: Tensor) -> Tensor:
        count, size = self.locs.shape
        heights = self.scales.log().sum(-1) + (math.log(count) + size * math.log(2 * math.pi) / 2)
        standard = (value.unsqueeze(-2) - self.locs) / self.scales
        return (-0.5 * standard.square().sum(-1) - heights).logsumexp(-1)

    def quantiles(self, levels: Sequence[float] | Tensor) -> Tensor:
        """``[levels, size]``. Each lies between the components' own, and is found by bisection."""
        level = torch.as_tensor(levels).to(self.locs).reshape(-1, 1, 1)
        normals = dist.Normal(self.locs, self.scales, validate_args=False)
        low, high = normals.icdf(level).aminmax(dim=1, keepdim=True)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_below = normals.cdf(middle).mean(1, keepdim=True) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return high.squeeze(1)
