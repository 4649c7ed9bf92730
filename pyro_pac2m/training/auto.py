"""The optimiser of ``num_steps="auto"``: Adam in each parameter's own units, until it settles."""

import math

import torch
from torch import Tensor

from pyro_pac2m.training.coordinates import GuideParts, per_log, positive_transforms
from pyro_pac2m.training.start import Start
from pyro_pac2m.training.updates import Adam, Update

MAX_STEPS = 20_000
#: The steps between two looks at the progress.
WINDOW = 50
# A window that gains less than this, in nats per point and step, is a plateau.
_GAIN = 2e-6
_RATE_WHEN_NEAR, _RATE, _CUT, _MAX_SETBACKS = 0.05, 0.02, 4.0, 5
_WARM_UP, _STRIDE, _LOG_RATE = 10, 25, 0.1


class _Track:
    """One parameter's step size, and what it has done in this window and the last."""

    def __init__(self, param: Tensor, unit: Tensor) -> None:
        self.unit, self.move = unit, torch.zeros_like(param)
        self.origin, self.mean = param.detach().clone(), param.detach().clone()
        self.earlier_mean = self.mean
        self.sum, self.gradients, self.shift, self.travel = (
            torch.zeros_like(param) for _ in range(4)
        )
        self.steps = 0


class AutoUpdate(Update):
    """Lowers its rate on each plateau, and has settled on the last."""

    def __init__(self) -> None:
        self._tracks: dict[Tensor, _Track] = {}
        self._steps = self._in_window = self._setbacks = 0
        self.has_settled = False

    @property
    def rate(self) -> float:
        return self._rate

    def begin(self, start: Start, params: dict[str, Tensor], parts: GuideParts) -> None:
        """Move the parameters to the start."""
        self._is_near, self._logs = start.is_near, positive_transforms(params)
        self._num_points = start.num_points if start.num_points > 1 else 100.0
        self._rate = _RATE_WHEN_NEAR if start.is_near else _RATE
        self._plateaus_left, self._window = (3, WINDOW) if start.is_near else (4, 2 * WINDOW)
        self._adam, self._is_primed = Adam(self._rate, beta2=0.99), False
        # One point's worth of curvature gives the steps of standardised data.
        reach = min(math.sqrt(self._num_points), 30.0)
        for name, param in params.items():
            param.data.copy_(start.values.get(name, param))
            unit = start.units.get(name)
            if param in self._logs:
                unit = per_log(param, self._logs[param])
            elif unit is None:  # the noise of a whole row of correlations adds up
                unit = torch.full_like(
                    param, len(param) ** -0.5 if param in parts.correlations else 1.0
                )
            elif not start.is_near:
                unit = (reach * unit).clamp(max=1.0)
            elif param in parts.locations:
                unit = reach * unit
            else:  # it may be the log of a scale, for which a step of one is large
                unit = (reach * unit).clamp(max=1.0).maximum(unit)
            self._tracks[param] = _Track(param, unit)

    def __call__(self, params: list[Tensor]) -> None:
        used = [param for param in params if param.grad is not None]
        self.apply(used, [param.grad.to_dense() for param in used])  # type: ignore[union-attr]

    @torch.no_grad()
    def apply(self, params: list[Tensor], gradients: list[Tensor]) -> None:
        """One update, from gradients that need not be in ``.grad``."""
        for param in params:
            if param not in self._tracks:
                self._tracks[param] = _Track(param, torch.ones_like(param))
        tracks = [self._tracks[param] for param in params]
        self._steps, self._in_window = self._steps + 1, self._in_window + 1
        self._adam.lr = self._rate * min(1.0, self._steps / _WARM_UP)
        scaled = [gradient * track.unit for gradient, track in zip(gradients, tracks, strict=True)]
        self._adam.apply([track.move for track in tracks], scaled)
        for param, gradient, track in zip(params, gradients, tracks, strict=True):
            param.addcmul_(track.move, track.unit)
            track.travel += track.move
            track.move.zero_()
            track.sum += param - track.origin
            track.gradients += gradient
            track.steps += 1
        if self._steps % _STRIDE == 0:
            self._adjust_units()
        if self._in_window == self._window:
            self._end_window()

    def recover(self) -> bool:
        """After a step has failed, go back to the last window at a lower rate, if that may help."""
        self._setbacks += 1
        if not self._steps or self._setbacks > _MAX_SETBACKS:
            return False
        for param, track in self._tracks.items():
            param.data.copy_(track.mean)
            self._tracks[param] = _Track(param, track.unit)
        self._rate, self._in_window, self._is_primed = self._rate / _CUT, 0, False
        self._adam = Adam(self._rate, beta2=0.99)
        return True

    def means(self) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """The parameters' means in the last window but one, and in the last."""
        tracks = self._tracks.items()
        return {p: t.earlier_mean for p, t in tracks}, {p: t.mean for p, t in tracks}

    def _adjust_units(self) -> None:
        far = 0
        for param, track in self._tracks.items():
            # Without a start from L-BFGS, an element that runs one way at full speed has far to go.
            is_far = (track.travel.abs() > 0.7 * _STRIDE * self._rate) & (not self._is_near)
            if param in self._logs:
                boost = 1 + is_far * max(0.0, _LOG_RATE / self._rate - 1)
                track.unit = boost * per_log(param, self._logs[param])
            else:
                track.unit = track.unit * (1 + 2 * is_far)
            far += int(is_far.sum())
            track.travel.zero_()
        self._is_primed &= far <= 0.01 * sum(param.numel() for param in self._tracks)

    def _end_window(self) -> None:
        """Only gradients are used, since the value of PAC2Bayes is not what it descends."""
        gain = 0.0
        for param, track in self._tracks.items():
            steps = max(track.steps, 1)
            # Along the last window's shift, this window's gradients are free of its noise.
            gain -= float((track.gradients * track.shift).sum()) / steps
            track.earlier_mean, track.mean = track.mean, track.origin + track.sum / steps
            track.shift, track.origin = param - track.origin, param.detach().clone()
            track.sum.zero_(), track.gradients.zero_()
            track.steps = 0
        is_plateau = self._is_primed and gain / self._window < _GAIN * self._num_points
        self._in_window, self._is_primed = 0, not is_plateau
        if is_plateau:
            self._rate, self._plateaus_left = self._rate / _CUT, self._plateaus_left - 1
            self._window += 0 if self._is_near else WINDOW
            self.has_settled = not self._plateaus_left
            for param, track in self._tracks.items():  # the mean has less noise than the last step
                param.copy_(track.mean)
                track.origin = track.mean
