"""The posterior density that the reports fit: the log joint, weighted as the loss weighs it."""

import math
from dataclasses import replace
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.bounds import robust_factors
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.kinds import kinds_of
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.outcomes import is_discrete
from pyro_pac2m.points.roles import Role, Selection
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, plan_call
from pyro_pac2m.tools.joint.joining import in_few_calls, kept
from pyro_pac2m.tools.joint.log_joint import LogJoint, Piece, has_moving_bounds

#: The guide's draws give the column ``spread`` and the start. A thousand leave the spread 2% of
#: noise. A model with more than ``_MANY_LATENTS`` gets fewer, which leave it 5%.
_GUIDE_DRAWS, _FEWER_GUIDE_DRAWS, _MANY_LATENTS = 1000, 200, 1000
#: So many of those draws are tried as the start, beside their median.
_CANDIDATES = 16
#: Without any prior, an effect that the data do not bound would have no optimum.
_LEAST_KL_WEIGHT = 1e-3
#: A parameter gets a normal prior whose deviation is this many times one plus its size. That
#: holds only the directions which change nothing, such as the sum of a simplex's logits.
_PARAMETER_REACH = 100


class Density:
    """A model's posterior on its training data, as a function of a table of unconstrained latents.

    The guide only says which latents there are, and where to start. The model's own parameters
    count as latents. Making a density is quick at any size; :meth:`find_start` must follow.

    :param loss: It says what a point is, and gives ``kl_weight`` and ``robustness``.
    :param selection: What a point is, under a loss of Pyro's.
    """

    def __init__(
        self, model: Function, guide: Function, batches: Batches, loss: Any, selection: Selection
    ) -> None:
        if not (loss is None or isinstance(loss, ELBO) or callable(loss)):
            raise TypeError(f"loss must be the loss that trained the guide, or None. Got {loss!r}.")
        self._kl_weight, self._robustness = 1.0, 0.0
        if isinstance(loss, PointwiseLoss):
            selection, self._robustness = loss.stepper.objective.selection, float(loss.robustness)
            self._kl_weight = max(float(loss.kl_weight), _LEAST_KL_WEIGHT)
        self.request = Request(selection=selection, rows=Rows.TRAINING, predicts=True)
        self._came_in_batches = batches.single is None
        given = kept(batches)
        with advising(model, given):
            joined = in_few_calls(model, guide, given)
            #: The plan of the first batch.
            self.plan, _ = plan_call(Call(model, guide, *next(iter(joined))), self.request)
        nesting = getattr(loss, "max_plate_nesting", math.inf)
        self.joint = LogJoint(
            model, guide, joined, self.plan, selection, max_plate_nesting=nesting, validates=False
        )
        self.columns = self.joint.columns

        drawn = self.joint.draw_guide(min(self.joint.chunk, _GUIDE_DRAWS))
        self._check_latents()
        #: The number of columns that are latents. Those of the parameters follow.
        self.num_latents = drawn.shape[1]
        piece, self.parameters = self.joint.add_parameters(drawn)
        self._check_data(piece)
        if not self.columns.size:
            raise ValueError("The model has no continuous latent or parameter to report on.")
        sites = [placement.site for placement in piece.points.layout.placements]
        #: The latents with a bound that is itself uncertain.
        self.with_moving_bounds = [site.name for site in sites if has_moving_bounds(site)]
        values = [
            param.detach().cpu().flatten() for param in dict.fromkeys(self.parameters.values())
        ]
        #: A table of the guide's draws.
        self.guide_draws = torch.cat([drawn, *(v.expand(len(drawn), -1) for v in values)], 1)

        # The rest is set by find_start.
        empty = self.guide_draws.new_zeros(0)
        #: Where the search begins, and the guide's deviations there.
        self.start, self.start_scale = empty, empty
        #: Each point's weight beside the prior, over all batches. A masked point's is zero.
        self.weights = empty
        #: For each column, the precision of a normal prior around the start that we add.
        self.ridge = empty
        self._robust_offsets: list[Tensor] = []

    def find_start(self) -> None:
        """Find where to start, the points' weights, and the latents that nothing reads."""
        wanted = _GUIDE_DRAWS if self.columns.size <= _MANY_LATENTS else _FEWER_GUIDE_DRAWS
        if (have := len(self.guide_draws)) < wanted:
            more = self.joint.draw_guide(wanted - have, start=have)
            self.guide_draws = torch.cat([self.guide_draws, more])
        draws = self.guide_draws
        # The median of a guide with several modes may lie between them, so some draws compete. The
        # last row is off the optimum, where the gradient of a latent that is read may be zero.
        table = torch.cat([draws.median(0)[0][None], draws[:_CANDIDATES], draws[:1] * 1.01 + 1e-4])
        totals, gradients, weights = table.new_zeros(len(table)), torch.zeros_like(table), []
        self._robust_offsets, self.joint.pinned = [], None
        for piece in self.joint.pieces(table):
            if piece.draws.start == 0:
                self._robust_offsets.append(self._robust_offset(piece))
                weights.append(self._weights(piece).detach().cpu().double())
            total = self.log_lik(piece).sum(1).cpu() + piece.log_prior(is_unconstrained=False)
            gradients[piece.draws] += piece.gradient(total).abs()
            totals[piece.draws] += total.detach()
        self.weights, is_read = torch.cat(weights), (gradients != 0).any(0)
        self.start = table[totals.nan_to_num(-math.inf).argmax()]
        if not is_read.all():  # such a latent gets only the ridge, and must not overflow meanwhile
            self.joint.pinned = self.start.masked_fill(is_read, math.nan)
        # A guide without spread, such as AutoDelta, gets one that single precision can resolve.
        scale = draws.std(0).nan_to_num(0.0).maximum(1e-4 * self.start.abs()).clamp(min=1e-8)
        self.start_scale = scale.where(is_read, 1.0)
        self.ridge = (_PARAMETER_REACH * (1 + self.start.abs())) ** -2
        self.ridge[: self.num_latents], self.ridge[~is_read] = 0.0, 1.0

    def soften_bounds(self, table: Tensor) -> None:
        """Give the latents with moving bounds the coordinates of ``SoftBounds``, and start again.

        :param table: Draws from a first fit. Their deviations become the margins.
        """
        for name, values in self.joint.values(table, self.with_moving_bounds).items():
            self.columns.margins[name] = values.std(0).clamp(min=torch.finfo(values.dtype).tiny)
        self.guide_draws = self.guide_draws[:0]
        self.find_start()

    def log_lik(self, piece: Piece) -> Tensor:
        """``[draws, points]``: each point's part in the log density."""
        log_lik, robustness = piece.points.log_lik, self._robustness
        if robustness:  # its gradient is each point's own, times its robust factor
            exponent = robustness * log_lik + self._robust_offsets[piece.batch]
            log_lik = exponent.expm1() / robustness
        return self._weights(piece) * log_lik

    def ridge_gradients(self, table: Tensor) -> Tensor:
        """The gradient of the ridge's negative log density, at each row."""
        return (table - self.start) * self.ridge

    def energy(self, table: Tensor) -> tuple[float, Tensor]:
        """The rows' mean negative log density, and its gradient at each.

        It is infinite if the model is invalid at some row, as after a step too far.
        """
        gradients = self.ridge_gradients(table)
        value = float((gradients * (table - self.start)).sum()) / 2
        try:
            for piece in self.joint.pieces(table):
                total = self.log_lik(piece).cpu().sum(1, dtype=torch.double) + piece.log_prior()
                value -= float(total.detach().sum())
                gradients[piece.draws] -= piece.gradient(total)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if not is_invalid_here(error):
                raise
            value = math.inf
        return value / len(table), gradients

    def locate(self) -> tuple[Tensor, Tensor, int]:
        """Each point's first and last row, which are -1 if it has none, and the number of rows."""
        request, spans, count = replace(self.request, predicts=False, locates=True), [], 0
        for call in self.joint.calls():
            plan, _ = plan_call(call, request)
            assert plan.located is not None
            span = torch.stack([plan.located.first_row, plan.located.last_row])
            spans.append((span + count).where(span >= 0, -1))
            count += plan.num_rows
        first, last = torch.cat(spans, 1)
        return first, last, count

    def _robust_offset(self, piece: Piece) -> Tensor:
        """What makes each point's factor that of the loss, at the piece's first draw."""
        points, robustness = piece.points, self._robustness
        log_lik = points.log_lik[:1].detach()
        if not robustness:
            return log_lik.new_zeros(())
        factors = robust_factors(log_lik, points.weight, robustness, kinds_of(points))
        return factors.log() - robustness * log_lik[0]

    def _weights(self, piece: Piece) -> Tensor:
        """The points' weights, without the scale by which a minibatch stands for all the data."""
        scale = piece.prior_scale
        if self._came_in_batches:
            sites = (p.site for p in piece.points.layout.placements if p.role is Role.DATA)
            scale = min(
                site.scale
                if isinstance(site.scale, float)
                else piece.prior_scale * math.prod(plate.ratio for plate in site.plates)
                for site in sites
                if site.log_prob is not None
            )
        return piece.points.weight / (scale * self._kl_weight)

    def _check_latents(self) -> None:
        for name in self.columns.held:
            support = self.columns.supports.get(name, self.plan.supports[name])
            if not is_discrete(support):
                raise ValueError(
                    f"Standard errors need a map from unconstrained numbers onto each latent, and "
                    f"there is none onto the support of '{name}', {support}. Compute that site "
                    "from a latent with a simpler support."
                )
            raise ValueError(
                f"Standard errors need continuous latents, and '{name}' is none. If it is "
                "discrete, enumerate it in the model, with infer={'enumerate': 'parallel'}."
            )

    def _check_data(self, piece: Piece) -> None:
        if not (piece.points.weight > 0).any():
            raise ValueError("The model observes no data here. Pass the data that trained it.")
        is_one_call = self.joint.batches.single is not None
        for site in (placement.site for placement in piece.points.layout.placements):
            subsampled = [plate.name for plate in site.plates if plate.ratio > 1]
            if subsampled and not self._came_in_batches:
                raise ValueError(
                    f"These data are only a minibatch of plate '{subsampled[0]}'. Pass all the "
                    "data that trained the guide, at once or as an iterable of batches."
                )
            is_local = site.name in self.plan.local and not is_one_call
            if site.name in self.columns.examples and (subsampled or is_local):
                raise ValueError(
                    f"Each batch has its own values of '{site.name}'. Pass all the rows at once."
                )
