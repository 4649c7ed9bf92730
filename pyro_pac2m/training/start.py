"""What the search for the ELBO's optimum hands to the training."""

from typing import NamedTuple

from torch import Tensor

from pyro_pac2m.training.curvature import Basis


class Start(NamedTuple):
    """Where the training begins. It holds plain vectors, so it serves any copy of the problem."""

    point: Tensor
    #: Moves that each cost the ELBO about half a nat, if the point is near its optimum.
    basis: Basis
    #: That of the ELBO to which it belongs.
    kl_weight: float
    #: The coordinates that nothing reads, and that must stay where they are. None if all are read.
    is_held: Tensor | None = None
    #: Whether the point is the ELBO's optimum on some frozen draws, and on some of the data.
    is_near: bool = False
    #: Whether those were fewer than the data that are kept.
    is_from_sample: bool = False
    #: Whether it is the optimum of all the data, and good on fresh draws.
    is_optimum: bool = False
    #: Whether that holds for an autoguide's correlations too.
    has_fitted_shapes: bool = False
    #: Whether stochastic steps could not come nearer to that.
    is_exact: bool = False
    #: If it may be a poor local optimum: the far start from which to look for a better one.
    rival: "Start | None" = None
    #: Whether whole passes have switched many latents off. A rival that is as good is then better.
    has_collapsed: bool = False
    #: How it was found, or why it is not the optimum.
    note: str = ""
