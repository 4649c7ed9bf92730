"""Runs a model without its guide, at latents that stay the same from one call to the next.

Two such runs differ only by their arguments, so they show exactly how the model reads its rows.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_pac2m._runtime.dispatch import without_function_modes
from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m.engines.noise import Noise
from pyro_pac2m.engines.random_numbers import Sampler
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.outcomes import support_of
from pyro_pac2m.points.run import Context, RunSetup, TraceMaker, traced, unconstrained_of
from pyro_pac2m.points.sites import Site


class Trial(Messenger):
    """One draw of a model's latents, under which it can be run on any arguments.

    The caller provides a sandbox.

    :param seed: Decides the draw.
    :param spread: The deviation of the draw in unconstrained space, around zero. With None, the
        latents come from their priors.
    :param of_rows: The latents that have a value for each row. Those, and all noise outside the
        sample sites, such as dropout, come from one constant in place of random numbers. A row's
        value then does not depend on its position.
    """

    def __init__(
        self,
        seed: int,
        spread: float | None,
        of_rows: Collection[str] = (),
        max_plate_nesting: float = math.inf,
    ) -> None:
        super().__init__()
        self._seed, self._spread, self._of_rows = seed, spread, of_rows
        self._draws: dict[Hashable, Tensor] = {}
        self._params: dict[Tensor, None] = {}
        self._setup = RunSetup(
            _WithoutGuide(validates=False), max_plate_nesting, lists_operations=False
        )

    def run(self, call: Call) -> list[Site]:
        """The model's sites. An index out of bounds raises before any kernel has seen it."""
        with CheckedIndices(), _ConstantNoise(), self:
            sites, self._setup, _ = self._setup.run_until_known(call)
        return sites

    @property
    def inputs(self) -> list[Tensor]:
        """The draws and parameters of the runs so far, in which those can be differentiated."""
        return [tensor for tensor in (*self._draws.values(), *self._params) if tensor.requires_grad]

    def _pyro_post_param(self, msg: Any) -> None:
        self._params[unconstrained_of(msg["value"])] = None

    def _pyro_sample(self, msg: Any) -> None:
        is_enumerated = msg["infer"].get("enumerate") == "parallel"
        if msg["value"] is not None or site_is_subsample(msg) or is_enumerated:
            return
        if msg["name"] in self._of_rows or not hasattr(msg["fn"], "batch_shape"):
            return
        fn, transform = msg["fn"], _from_unconstrained(msg["fn"])
        key = msg["name"], fn.batch_shape + fn.event_shape
        if key not in self._draws:
            with without_function_modes(), PrivateStream(hash((self._seed, len(self._draws)))):
                self._draws[key] = self._new_draw(fn, transform)
        drawn = self._draws[key]
        msg["value"], msg["done"] = drawn if transform is None else transform(drawn), True

    def _new_draw(self, fn: Any, transform: Any) -> Tensor:
        try:
            value = fn.sample()
        except NotImplementedError:  # an improper prior, whose draws are made up below
            value = torch.zeros(fn.batch_shape + fn.event_shape)
        if transform is None:
            return value
        free = transform.inv(value).detach()
        if self._spread is not None:
            free = self._spread * torch.randn_like(free)
        return free.clone().requires_grad_()


def _from_unconstrained(fn: Any) -> Any:
    """The bijection onto the distribution's support. None if it has none, as a discrete one."""
    try:
        return biject_to(support_of(fn))
    except NotImplementedError:  # how torch says that it knows no such bijection
        return None


@dataclass(frozen=True)
class _WithoutGuide(TraceMaker):
    """Runs the model alone."""

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        return traced(call.model, call, enumeration, plate(), around_model), Trace()


class _ConstantNoise(Noise):
    """Makes every random number one half, which is valid as normal, uniform and gamma noise."""

    def draw(self, sampler: Sampler, *inputs: Tensor, reads_inputs: bool = False) -> Tensor:
        with without_function_modes():
            drawn = sampler(*inputs)
            return torch.full_like(drawn, 0.5 if drawn.is_floating_point() else 0)
