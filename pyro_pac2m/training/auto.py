"""The optimiser of ``num_steps="auto"``: Adam in the basis of the start, until it settles.

It works in windows of steps. A window that gains next to nothing is a plateau. On each plateau
the parameters go to their mean over the window, which has less noise than the last step, and the
rate falls. Only gradients are used, since the value of PAC2Bayes is not what it descends.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.start import Start
from pyro_pac2m.training.updates import Adam, Update

#: A window that gains less than this, in nats per point and step, is a plateau.
_PLATEAU = 2e-6
#: The rate is divided by this on a plateau, and after a step has failed.
_SLOWING = 4
#: The rate rises over so many first steps, in which Adam's estimates are still rough.
_WARM_UP_STEPS = 10
#: Adam averages squared gradients over this many steps, or over so many epochs if that is longer.
#: With a shorter memory, it would weigh a rare group's batch less than the others.
_MEMORY_STEPS, _MEMORY_EPOCHS = 100, 5
#: A coordinate has far to go if over so many steps it has made this share of the most that Adam
#: allows. Its steps are then made larger by the last factor.
_STRIDE, _FULL_SPEED, _SPEED_UP = 25, 0.7, 3
#: While more than this share of the coordinates have far to go, no window is a plateau.
_FEW_STILL_TRAVELLING = 0.01
#: From a far start, the guide's scales grow at this share of the rate for so many steps. A network
#: whose noise grows before its weights have found the signal switches its units off for good.
_PATIENT_GAIN, _PATIENT_STEPS = 0.1, 750
#: For the same reason, the locations of a guide with scales take steps that are so much larger.
_EAGER_GAIN = 2.0
#: How often it may go on after settling too early, and after a failed step.
_MOST_RESUMPTIONS, _MOST_RECOVERIES = 2, 5
#: The most that a step's size exceeds the ELBO's deviation, from a near and from a far start.
_MOST_NEAR_GAIN, _MOST_FAR_GAIN = 10.0, 30.0


class _Pace(NamedTuple):
    """The first rate, the steps in the first window, and the plateaus that it takes to settle."""

    rate: float
    window: int
    plateaus: int


#: For a start that is the loss's own optimum, one near it, and any other. At the optimum, steps
#: could only add noise. So a few measure the gradient, and the check decides whether to go on.
_EXACT, _NEAR, _FAR = _Pace(0.0, 10, 1), _Pace(0.1, 25, 3), _Pace(0.02, 100, 4)


class _Window:
    """Sums over the steps since the last window closed."""

    def __init__(self, origin: Tensor) -> None:
        self.origin, self.num_steps = origin, 0
        self.moves, self.gradients = torch.zeros_like(origin), torch.zeros_like(origin)


class AutoUpdate(Update):
    """Moves the parameters to ``start``, and trains from there.

    :param is_exact: Whether the loss that it is to descend is least at the start.
    """

    def __init__(self, problem: Problem, space: Coordinates, start: Start, is_exact: bool) -> None:
        self.space, self.basis = space, start.basis
        #: Whether the last plateau has been reached.
        self.has_settled = False
        #: The mean point of the last window and of the one before, and the last one's gradient.
        self.mean = self.earlier_mean = start.point
        self.gradient = torch.zeros_like(start.point)

        self._num_points, self._epoch = problem.size.num_points, problem.data.steps_per_epoch
        self._is_near, self._is_location = start.is_near, space.mask(problem.guide_params.locations)
        self._is_scale = space.mask(problem.guide_params.scales)
        self._is_flow = bool(problem.guide_params.flow_weights)
        #: For each move of the basis, how many of them a step at the rate of one takes.
        self._gains = self._near_gains() if start.is_near else self._far_gains()
        #: For the parameters that first appear in a later step.
        self._known, self._for_others = set(space.params), Adam(_FAR.rate)
        self._num_resumptions = self._num_recoveries = 0
        space.is_held = start.is_held
        space.write(start.point)
        self._begin(_EXACT if is_exact else self._usual_pace())

    def resume(self) -> bool:
        """Speed up again after settling too early. False if that has been tried enough."""
        self._num_resumptions += 1
        if self._num_resumptions > _MOST_RESUMPTIONS:
            return False
        self._begin(self._usual_pace())
        return True

    def recover(self) -> bool:
        """After a step has failed, go back to the last window at a lower rate, if that may help."""
        has_moved = self._num_steps > 0 or self._num_recoveries > 0
        self._num_recoveries += 1
        if not has_moved or self._num_recoveries > _MOST_RECOVERIES:
            return False
        self.space.write(self.mean)
        self._begin(_Pace(self._rate / _SLOWING, self._pace.window, self._plateaus_left))
        return True

    @torch.no_grad()
    def apply(self, params: list[Tensor], gradients: list[Tensor], weight: float = 1.0) -> None:
        self._num_steps += 1
        rate = self._rate * min(1.0, self._num_steps / _WARM_UP_STEPS)
        self._adam.lr = self._for_others.lr = rate
        given = dict(zip(params, gradients, strict=True))
        if others := [param for param in params if param not in self._known]:
            self._for_others.apply(others, [given[param] for param in others])
        own = (given[p] if p in given else torch.zeros_like(p) for p in self.space.params)
        gradient = self.space.gradient(own).mul_(weight)
        self._adam.apply([self._amounts.zero_()], [self._gains * self.basis.slopes(gradient)])
        point = self.space.read().add_(self.basis.move(self._gains * self._amounts))
        self.space.write(point)

        self._travel += self._amounts
        if self._num_steps % self._in_whole_epochs(_STRIDE) == 0:
            self._speed_up_the_travellers()
        window = self._window
        window.num_steps += 1
        window.moves += point.sub_(window.origin)
        window.gradients += gradient
        if window.num_steps == self._in_whole_epochs(self._window_length):
            self._close_window()

    def _usual_pace(self) -> _Pace:
        """Batches add noise in proportion to the root of their number, so the rate ends lower."""
        pace = _NEAR if self._is_near else _FAR
        extra = math.ceil(math.log(self._epoch, _SLOWING**2)) if self._is_near else 0
        return pace._replace(plateaus=pace.plateaus + extra)

    def _begin(self, pace: _Pace) -> None:
        """Start Adam afresh."""
        self._pace, (self._rate, self._window_length, self._plateaus_left) = pace, pace
        memory = max(_MEMORY_STEPS, _MEMORY_EPOCHS * self._epoch)
        self._adam = Adam(pace.rate, beta2=1 - 1 / memory)
        self._num_steps, self.has_settled = 0, False
        #: The last step, and the sum of those in this stride, in moves of the basis over gains.
        self._amounts, self._travel = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        #: How far the last window has moved the point, unless it is not to be judged by that.
        self._shift: Tensor | None = None
        self._window = _Window(self.space.read())

    def _in_whole_epochs(self, num_steps: int) -> int:
        """Over an epoch, the noise that comes from the choice of batches cancels."""
        return math.ceil(num_steps / self._epoch) * self._epoch

    def _speed_up_the_travellers(self) -> None:
        """Raise the step size of coordinates that keep moving one way.

        Logarithms are left out, since a few units span their whole range. From a far start they
        only get the rate that a near start has.
        """
        furthest = self._in_whole_epochs(_STRIDE) * self._rate
        is_travelling = self._travel.abs() > _FULL_SPEED * furthest
        faster = self._gains.where(~is_travelling, _SPEED_UP * self._gains)
        if self._is_near:
            self._gains = faster.where(self._is_location, self._gains)
        else:
            of_logs = 1 + is_travelling * max(0.0, _NEAR.rate / self._rate - 1)
            if self._num_steps < _PATIENT_STEPS:
                of_logs = of_logs.where(~(self._is_scale & (self._travel > 0)), _PATIENT_GAIN)
            self._gains = faster.where(~self.space.is_log, of_logs / self.basis.units)
        if is_travelling.sum() > _FEW_STILL_TRAVELLING * len(is_travelling):
            self._shift = None
        self._travel.zero_()

    def _close_window(self) -> None:
        window, earlier_shift = self._window, self._shift
        self.gradient = window.gradients / window.num_steps
        self.earlier_mean, self.mean = self.mean, window.origin + window.moves / window.num_steps
        # The last point has noise, which the next window undoes, and that would count as a loss. In
        # a large network or on batches it hides a slow gain, so there the window's mean tells the
        # shift. Elsewhere it does no harm, and ends the fit sooner.
        has_little_noise = self._is_near and self._epoch == 1
        end = self.space.read() if has_little_noise else 2 * self.mean - window.origin
        self._shift = end - window.origin
        # Along the earlier window's shift, this window's gradients are free of its noise.
        gain = math.inf if earlier_shift is None else -float(self.gradient @ earlier_shift)
        if not self._rate or gain < _PLATEAU * self._num_points * window.num_steps:
            self._rate, self._plateaus_left = self._rate / _SLOWING, self._plateaus_left - 1
            self._window_length += 0 if self._is_near else self._pace.window // 2
            self.has_settled, self._shift = not self._plateaus_left, None
            self.space.write(self.mean)
        self._window = _Window(self.space.read())

    def _near_gains(self) -> Tensor:
        """Such a step in all locations would move each row's prediction by about its noise."""
        num_locations = max(1, int(self._is_location.sum()))
        reach = min(math.sqrt(self._num_points / num_locations), _MOST_NEAR_GAIN)
        # Anything else may be the log of a scale, for which a step of one is large.
        units, matrix = self.basis.restricted(~self._is_location)
        sizes = torch.cat([matrix.norm(dim=0), units[len(matrix) :]])
        if self._is_flow:  # a deviation is vast along its flat directions, and steps would blow up
            return (_FAR.rate / _NEAR.rate * sizes.reciprocal()).clamp(max=reach)
        return sizes.reciprocal().clamp(max=reach).clamp(min=1.0)

    def _far_gains(self) -> Tensor:
        """One point's worth of curvature gives the steps that standardised data would get."""
        units = self.basis.units
        gains = units.reciprocal().clamp(max=min(math.sqrt(self._num_points), _MOST_FAR_GAIN))
        gains = gains.where(~self.space.is_log & (units != 1), 1 / units)
        return gains.where(~(self._is_location & self._is_scale.any()), _EAGER_GAIN * gains)
