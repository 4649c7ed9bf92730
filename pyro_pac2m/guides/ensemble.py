"""An autoguide of several point masses."""

from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoGuide, init_to_median
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.infer.autoguide.utils import deep_setattr, helpful_support_errors
from pyro.nn import PyroModule, PyroParam
from pyro.ops.tensor_utils import periodic_repeat
from torch import Tensor
from torch.distributions import transform_to

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.stored import by_public_name
from pyro_pac2m.points.run import ENSEMBLE_SIZE

_JITTER = 0.1


class AutoEnsemble(AutoGuide):
    """A uniform mixture of point masses, for any model that ``AutoDelta`` takes.

    Under :class:`PAC2Bayes` and :class:`PACmBayes` the members are the particles, so the loss
    has no sampling noise. Under ``Trace_ELBO`` each step trains one member at random, which gives
    an ensemble of MAP fits. Each call, and so each draw of ``Predictive``, picks one member.

    The members' values for site ``w`` are the parameter ``AutoEnsemble.members.w``, of shape
    ``(num_members, *w.shape)``.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> def model(y):
    ...     mean = pyro.sample("mean", Normal(0.0, 1.0))
    ...     with pyro.plate("rows", len(y)):
    ...         pyro.sample("y", Normal(mean, 1.0), obs=y)
    >>> _ = AutoEnsemble(model, num_members=3)(torch.randn(10))
    >>> pyro.param("AutoEnsemble.members.mean").shape
    torch.Size([3])

    :param num_members: The number of point masses.
    :param init_loc_fn: Called once for each member and site. Members that it starts at the same
        value are moved a little apart: real values by a tenth of their size, and by 0.1 at most.
    :param create_plates: As for other autoguides.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        num_members: int = 5,
        *,
        init_loc_fn: Callable[..., Any] = init_to_median,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        self.num_members = checked_count("num_members", num_members)
        self.init_loc_fn = init_loc_fn
        super().__init__(InitMessenger(init_loc_fn)(model), create_plates=create_plates)

    def __reduce__(self) -> tuple[Any, ...]:
        return *by_public_name(self), self.__getstate__()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        starts = []
        for _ in range(self.num_members):
            super()._setup_prototype(*args, **kwargs)
            starts.append(self.prototype_trace.nodes)
        self.members = PyroModule()
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            shape, support = site["fn"].shape(), site["fn"].support
            values = torch.stack([start[name]["value"].detach().expand(shape) for start in starts])
            for frame in site["cond_indep_stack"]:
                if frame.full_size not in (None, frame.size):
                    dim = frame.dim - site["fn"].event_dim
                    values = periodic_repeat(values, frame.full_size, dim).contiguous()
            with helpful_support_errors(site):
                deep_setattr(self.members, name, PyroParam(_apart(values, support), support))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw one member, and return its value for each latent site."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)
        sites = dict(self.prototype_trace.iter_stochastic_nodes())
        stacks = {name: attrgetter(name)(self.members) for name in sites}
        for name, values in stacks.items():
            if len(values) != self.num_members:
                raise ValueError(
                    f"The stored parameter for '{name}' has {len(values)} members, not "
                    f"{self.num_members}. Match num_members, or call pyro.clear_param_store()."
                )
        device = next((values.device for values in stacks.values()), None)
        # Masked, because the choice of a member is no part of the KL.
        uniform = dist.Categorical(logits=torch.zeros(self.num_members, device=device)).mask(False)
        infer: Any = {"is_auxiliary": True, ENSEMBLE_SIZE: self.num_members}
        member = pyro.sample(f"_{self._pyro_name}_member", uniform, infer=infer)

        result = {}
        for name, site in sites.items():
            event_dim, shape = site["fn"].event_dim, stacks[name].shape[1:]
            # A particle plate leaves dims of size 1 where the site's own batch dims go.
            outer = member.shape[: max(0, member.dim() - (len(shape) - event_dim))]
            value = stacks[name].index_select(0, member.reshape(-1)).reshape(outer + shape)
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                value = pyro.subsample(value, event_dim=event_dim)
                result[name] = pyro.sample(name, dist.Delta(value, event_dim=event_dim))
        return result

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each latent's median over the members, taken in unconstrained space."""
        self(*args, **kwargs)
        medians = {}
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            transform = transform_to(site["fn"].support)
            medians[name] = transform(transform.inv(attrgetter(name)(self.members)).median(0)[0])
        return medians


def _apart(values: Tensor, support: Any) -> Tensor:
    """Members that start equal would get equal gradients for ever."""
    if len(values) == 1 or not torch.equal(values[0], values[1]):
        return values
    transform = transform_to(support)
    unconstrained = transform.inv(values)
    # A step in a logarithm is relative already. A real value, such as a trained weight, has units.
    size = values.square().mean().sqrt()
    is_small = 0 < size < 1 and torch.equal(unconstrained, values)
    jitter = _JITTER * size if is_small else _JITTER
    return transform(unconstrained + jitter * torch.randn_like(unconstrained))
