"""How hard the guide is pushed back from values at which the model is invalid.

The push has to outweigh what the loss gains by widening the guide. That is a hundred nats a point
on large overdispersed counts, and next to nothing under a model that is about right. A fixed cost
would be too weak for the first, and in the second each push would throw the guide far off.
"""

from torch import Tensor

from pyro_pac2m.bounds import log_mean_exp
from pyro_pac2m.points.points import Points

#: A guide that was invalid everywhere would pay this many times what its spread gains. The invalid
#: mass settles near a tenth of the inverse, well below one draw in a thousand.
COST_PER_GAIN = 300.0
#: The least gain that is assumed, in nats per point. The KL widens even a guide that gains nothing.
LEAST_GAIN = 0.01


def cost_of_invalid(points: Points) -> Tensor:
    """What the loss charges for each unit of the guide's mass at which the model is invalid.

    The gain is how far the particles together predict better than the median one. A mean would
    follow a particle at the edge of the domain, whose log-likelihood has no lower limit.
    """
    log_lik, weight = points.log_lik.detach(), points.weight.detach()
    gain = ((log_mean_exp(log_lik) - log_lik) * weight).sum(1).median().nan_to_num(0.0, 0.0, 0.0)
    num_points = weight.sum()
    return COST_PER_GAIN * (gain.abs() + LEAST_GAIN * num_points.where(num_points > 0, 1.0))
