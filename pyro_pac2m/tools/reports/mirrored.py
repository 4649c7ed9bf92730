"""Antithetic draws: a second run on the negated normal noise of the first.

Under our losses a guide can be a hundred times wider than the error of its mean. Pairs of runs
cancel the part of the Monte Carlo error that is linear in the noise, which would swamp that error.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of


def mirrored(is_second: bool) -> AbstractContextManager[Any]:
    """The context for the first or the second run of a pair. Both need the same seed."""
    return _Mirror() if is_second else nullcontext()


class _Mirror(DispatchMode):
    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, traits = op(*args, **kwargs), traits_of(op)
        if traits.name in ("randn", "randn_like", "normal_"):
            result.neg_().add_(2 * traits.named(args, kwargs).get("mean", 0.0))
        return result
