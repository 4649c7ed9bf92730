"""The optimiser of ``num_steps="auto"``: Adam in the basis of the start, until it settles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.training.newton import Basis
from pyro_pac2m.training.start import Start
from pyro_pac2m.training.updates import Adam, Update

# A window that gains less than this, in nats per point and step, is a plateau.
_PLATEAU = 2e-6
#: The steps between two looks at how far each coordinate has run.
_STRIDE = 25


class _Pace(NamedTuple):
    """The first rate, the steps in the first window, and the plateaus that it takes to settle."""

    rate: float
    window: int
    plateaus: int


#: For a start that is the loss's own optimum, one near it, and any other.
_EXACT, _NEAR, _FAR = _Pace(0.001, 10, 1), _Pace(0.1, 25, 3), _Pace(0.02, 100, 4)


class AutoUpdate(Update):
    """Quarters its rate on each plateau, and has settled on the last."""

    def begin(self, start: Start, num_points: float, is_optimum: bool) -> None:
        """Move the parameters to the start. ``is_optimum`` says that the loss is least there."""
        self.space, self.basis, self._start = start.space, start.basis, start
        self._num_points = num_points if num_points > 1 else 100.0
        self.space.write(start.point)
        self._known, self._others = set(self.space.params), Adam(_FAR.rate)
        self._gains, self._setbacks = _first_gains(start, self._num_points), 0
        self.mean = self.earlier_mean = start.point
        self._go(_EXACT if is_optimum else _NEAR if start.is_near else _FAR)

    def resume(self) -> bool:
        """Speed up again after settling too early, unless that has been tried enough."""
        self._setbacks += 2
        if has_hope := self._setbacks <= 4:
            self._go(_NEAR if self._start.is_near else _FAR)
        return has_hope

    def recover(self) -> bool:
        """After a step has failed, go back to the last window at a lower rate, if that may help."""
        self._setbacks += 1
        if has_hope := bool(self._steps or self._setbacks > 1) and self._setbacks <= 5:
            self.space.write(self.mean)
            self._go(self._pace._replace(rate=self._rate / 4, plateaus=self._plateaus_left))
        return has_hope

    def _go(self, pace: _Pace) -> None:
        self._pace, (self._rate, self._window, self._plateaus_left) = pace, pace
        self._adam, self._steps, self.has_settled = Adam(pace.rate, beta2=0.99), 0, False
        self._amounts, self._travel = (torch.zeros_like(self.mean) for _ in range(2))
        self._shift: Tensor | None = None
        self._open_window()

    def _open_window(self) -> None:
        self._origin, self._in_window = self.space.read(), 0
        self._moves, self._gradients = (torch.zeros_like(self.mean) for _ in range(2))

    @torch.no_grad()
    def apply(self, params: list[Tensor], gradients: list[Tensor]) -> None:
        self._steps, self._in_window = self._steps + 1, self._in_window + 1
        self._adam.lr = self._others.lr = self._rate * min(1.0, self._steps / 10)
        given = dict(zip(params, gradients, strict=True))
        if others := [param for param in params if param not in self._known]:
            self._others.apply(others, [given[param] for param in others])
        own = (given[p] if p in given else torch.zeros_like(p) for p in self.space.params)
        gradient = self.space.gradient(own)
        self._adam.apply([self._amounts.zero_()], [self._gains * self.basis.slopes(gradient)])
        point = self.space.read().add_(self.basis.move(self._gains * self._amounts))
        self.space.write(point)
        self._travel += self._amounts
        self._moves += point.sub_(self._origin)
        self._gradients += gradient
        if self._steps % _STRIDE == 0:
            self._speed_up_the_far()
        if self._in_window == self._window:
            self._close_window()

    def _speed_up_the_far(self) -> None:
        """A coordinate that runs one way at full speed has far to go. A logarithm never has."""
        is_far = self._travel.abs() > 0.7 * _STRIDE * self._rate
        faster = self._gains * (1 + 2 * is_far)
        if self._start.is_near:
            self._gains = faster.where(self.space.mask(self._start.guide.locations), self._gains)
        else:
            of_log = 1 + is_far * max(0.0, _NEAR.rate / self._rate - 1)
            self._gains = faster.where(~self.space.is_log, of_log / self.basis.units)
        if is_far.sum() > 0.01 * len(is_far):
            self._shift = None
        self._travel.zero_()

    def _close_window(self) -> None:
        """Only gradients are used, since the value of PAC2Bayes is not what it descends."""
        self.gradient, shift = self._gradients / self._window, self._shift
        self.earlier_mean, self.mean = self.mean, self._origin + self._moves / self._window
        self._shift = self.space.read() - self._origin
        # Along the last window's shift, this window's gradients are free of its noise.
        gain = math.inf if shift is None else -float(self.gradient @ shift) / self._window
        if gain < _PLATEAU * self._num_points:
            self._rate, self._plateaus_left = self._rate / 4, self._plateaus_left - 1
            self._window += 0 if self._start.is_near else self._pace.window // 2
            self.has_settled, self._shift = not self._plateaus_left, None
            self.space.write(self.mean)  # which has less noise than the last step
        self._open_window()


def _first_gains(start: Start, num_points: float) -> Tensor:
    """How many of the basis's moves a step at the rate of one takes."""
    space, (units, matrix) = start.space, start.basis
    if not start.is_near:  # one point's worth of curvature gives the steps of standardised data
        gains = units.reciprocal().clamp(max=min(math.sqrt(num_points), 30.0))
        return gains.where(~space.is_log & (units != 1), 1 / units)
    # Such a step in all locations would move each row's prediction by about its noise.
    is_location = space.mask(start.guide.locations)
    reach = min(math.sqrt(num_points / max(1, int(is_location.sum()))), 10.0)
    # Anything else may be the log of a scale, for which a step of one is large.
    others = Basis(units * ~is_location, matrix * ~is_location[: len(matrix), None])
    sizes = torch.cat([others.matrix.norm(dim=0), others.units[len(matrix) :]])
    return sizes.reciprocal().clamp(max=reach).clamp(min=1.0)
