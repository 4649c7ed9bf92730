"""Draws from the predictive distribution."""

from collections.abc import Iterable
from typing import Any

import pyro
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_names
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.joint_draws import Sharing, draw_values, mix_draws
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.values import prediction_stream

# Pyro's name for a model's return value, and the site that stands in for it here.
_RETURN, _RETURNED = "_RETURN", "_returned"


@exclusive
def predict(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    from_prior: Iterable[str] | None = None,
    seed: int | None = None,
    past: Any = None,
    return_sites: Iterable[str] | None = None,
    observed: str = "draw",
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
    per_row: bool | None = None,
    train: Any = None,
    eval_mode: bool = False,
) -> dict[str, Tensor]:
    """Draws of each site, by name, in the shapes of :class:`pyro.infer.Predictive`.

    Rows are new, and get new local latents. For the training rows pass ``past=train``, and
    every latent comes from the guide. Batches are joined along their rows, and all
    get the same draws of the parameters. A site that only some draws have is left out.

    Under our losses most of the guide's spread says how rows differ. So the rows share each draw
    only as far as the fit is uncertain, which makes sums over rows about as wide as they should be.
    Where an outcome feeds the next, each step takes a new draw. The sites without rows then belong
    to the rows' draws only in part.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> _ = guide(x, 2 * x)  # in place of training
    >>> predict(model, guide, (x[:5],), num_samples=100)["y"].shape
    torch.Size([100, 5])

    :param return_sites: By default all. ``"_RETURN"`` is the tensor that the model returns.
    :param observed: For a site that is given its values, ``"draw"`` new ones, or ``"keep"`` them.
    :param per_row: True gives each row a draw from the guide of its own, as replicated data sets
        need. False keeps each draw whole, as ``Predictive`` does.
    :param train: The training data, which tell how far the rows must share their draws. Pass them
        after a loop of your own, or each draw stays whole. :func:`fit` has found that out already.

    The other arguments are those of :func:`log_likelihood`.
    """
    if observed not in ("draw", "keep"):
        raise ValueError(f"observed must be 'draw' or 'keep', not {observed!r}.")
    names = checked_names("return_sites", return_sites, least=0) or ()
    wanted = {_RETURNED if name == _RETURN else name for name in names}

    def returning(*args: Any, **kwargs: Any) -> None:
        pyro.deterministic(_RETURNED, model(*args, **kwargs))

    def pick(site: Site) -> dict[str, Tensor]:
        kind = "draw" if observed == "draw" and site.kind is Kind.OBSERVED else "value"
        is_wanted = kind in site.extras and (site.name in wanted or not wanted)
        return {kind: site.extras[kind]} if is_wanted else {}

    redraws = observed == "draw"
    request = Request.of(
        local,
        data_plates,
        data_sites,
        from_prior,
        replicates=redraws,
        redraws_future=redraws,
        eval_mode=eval_mode,
    )
    with Restoring(), Seeded(seed):
        function = returning if _RETURNED in wanted else model
        stream = prediction_stream(function, guide, data, num_samples, request, past, convert)
        sharing = Sharing.of(stream, per_row, train)
        values = draw_values(stream, pick, sharing)
        found = mix_draws(stream, values, sharing)
    draws = {}
    for (name, _), tensor in found.items():
        tensor = tensor[:num_samples]
        if name == _RETURNED:
            draws[_RETURN] = tensor
        else:  # Predictive gives each site a dim for every plate of the model
            padding = [1] * (stream.setup.nesting - values.sites[name].batch_dims)
            draws[name] = tensor.reshape(num_samples, *padding, *tensor.shape[1:])
    if missing := [name for name in names if name not in draws]:
        warn(f"return_sites names '{missing[0]}', which is no site with a value in every draw.")
    return draws
