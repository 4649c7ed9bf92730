"""Finds the arrays that hold a model's outcomes, and whether training would read held-out ones.

A mask takes a point's density out of the loss, and leaves its value where the model can read it.
So nothing that still counts may read that value: no other point, no prior, no guide and no initial
value. One run on the tape answers that for all the folds.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.roles import Placement, Selection
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import MANY, NONE
from pyro_pac2m.scoring.cells import data_of_points, elements_by_cell, point_of_each_cell
from pyro_pac2m.scoring.plan import Located, Plan
from pyro_pac2m.scoring.row_tracking import RowSpans, shown_by
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.comparison.data_tape import DataTape
from pyro_pac2m.tools.comparison.masks import Masks
from pyro_pac2m.tools.comparison.starting import Make
from pyro_pac2m.tools.comparison.whole_run import whole_run

_FOR_A_SERIES = (
    "For a series, let each fold's test rows directly follow its training rows, as "
    "TimeSeriesSplit does"
)


class _Origin(NamedTuple):
    """Where in one array a data site finds its outcomes."""

    placement: Placement
    #: The array's key on the tape.
    key: int
    #: For each dim of the array: the index along it that each of the site's elements reads. That
    #: is NONE for an element that does not read the array, and MANY for one that reads several.
    indices: list[Tensor]


class WatchedRun:
    """One run as in training, with no plate subsampled, on a tape that began before ``make``.

    :param plan: That of the same model on the same data, which says what each site reads.
    """

    def __init__(
        self, make: Make, data: Batches, plan: Plan, selection: Selection, seed: int
    ) -> None:
        self._tape, self._plan = DataTape(), plan

        def watched_make() -> tuple[Function, Function]:
            pair = make()
            self._tape.take_as_data()  # it may have simulated the data
            return pair

        with self._tape.recording():
            run = whole_run(watched_make, data, plan, seed)
        #: The guide's sites, and then the model's.
        self.sites = run.sites
        self._parameters = run.parameters
        self.points = run.points(plan, selection)
        self._data = data_of_points(self.sites, self.points)
        self._origins = self._find_origins()

    def can_be_held_out(self) -> Tensor:
        """For each point, whether it is data that folds can split.

        A soft constraint is written as an observation too, and must stay in every fold. It shows
        itself by reading no data, or by being the only point of its statement.
        """
        points_of_statement = defaultdict(list)
        for origin in self._origins:
            point = point_of_each_cell(origin.placement, self.points)
            points_of_statement[self._statement(origin.placement.site)].append(point.flatten())
        is_data = torch.zeros(len(self.points.weight), dtype=torch.bool, device="cpu")
        for parts in points_of_statement.values():
            own = torch.cat(parts).unique()
            is_data[own] |= len(own) > 1
        return is_data & (self.points.weight.cpu() > 0)

    def rows_of_outcomes(self) -> tuple[Located, int]:
        """The rows of the longest arrays of outcomes that each point reads, and their number."""
        lengths = [len(self._tape.sources[o.key]) if o.indices else 0 for o in self._origins]
        spans, num_rows = RowSpans(self.points), max(lengths, default=0)
        for origin, length in zip(self._origins, lengths, strict=True):
            if length == num_rows > 1:
                spans.add(origin.placement, origin.indices[0])
        return spans.located(), num_rows

    def check_no_leak(self, is_held: Tensor, masks: Masks) -> None:
        """Refuse a fold whose fit would depend on the values that it holds out.

        :param is_held: For each point, whether it is held out.
        :param masks: Those under which the fold is trained.
        """
        sites = [site for site in self.sites if site.log_prob is not None]
        for key, is_secret in self._held_out_elements(is_held).items():
            in_python = self._tape.reach(key, is_secret, self._tape.read_in_python)
            if any(cells.any() for cells in in_python):
                raise self._read_in_python()
            readers = [site for site in sites if self._may_read(site, key)]
            densities = self._tape.reach(key, is_secret, [_density(site) for site in readers])
            scales = self._tape.reach(key, is_secret, [_scale(site) for site in readers])
            leaking = [
                site
                for site, density, scale in zip(readers, densities, scales, strict=True)
                if any((cells & counted_cells(site, masks)).any() for cells in (density, scale))
            ]
            if leaking:
                raise self._leak(leaking, key, is_secret)

    def _find_origins(self) -> list[_Origin]:
        """The arrays that each data site takes its outcomes from."""
        readers: dict[int, list[Placement]] = defaultdict(list)
        for placement in map(self._with_shown_data, self._data):
            for key in self._tape.may_be_read_by(shown_by(placement.site)):
                readers[key].append(placement)
        origins = []
        for key, placements in readers.items():
            shown = [shown_by(placement.site) for placement in placements]
            dims = range(self._tape.sources[key].dim())
            by_dim = [self._tape.owners(key, dim, shown) for dim in dims]
            for number, placement in enumerate(placements):
                indices = [owners[number] for owners in by_dim]
                if not indices or (indices[0] != NONE).any():
                    origins.append(_Origin(placement, key, indices))
        return self._without_settings(origins)

    def _with_shown_data(self, placement: Placement) -> Placement:
        """A site that observes a constant has its data in its density, as a factor has."""
        site = placement.site
        if site.value is None or self._tape.may_be_read_by(site.value):
            return placement
        return replace(placement, site=replace(site, value=None, value_shape=None))

    def _without_settings(self, origins: list[_Origin]) -> list[_Origin]:
        """Leave out small arrays that the points share, such as the centres of the columns."""
        num_cells, largest = Counter[str](), Counter[str]()
        for placement in self._data:
            cells = point_of_each_cell(placement, self.points)
            num_cells[self._statement(placement.site)] += cells.numel()
        sizes = [self._tape.sources[origin.key].numel() for origin in origins]
        statements = [self._statement(origin.placement.site) for origin in origins]
        for statement, size in zip(statements, sizes, strict=True):
            largest[statement] = max(largest[statement], size)
        return [
            origin
            for origin, statement, size in zip(origins, statements, sizes, strict=True)
            if size >= min(num_cells[statement], largest[statement])
        ]

    def _statement(self, site: Site) -> str:
        """One name for all the sites that a loop makes."""
        return self._plan.pooled.get(site.name, site.name)

    def _held_out_elements(self, is_held: Tensor) -> dict[int, Tensor]:
        """By the key of each array of outcomes, which of its elements the held-out points read."""
        found: dict[int, Tensor] = {}
        for placement, key, indices in self._origins:
            is_held_cell = is_held[point_of_each_cell(placement, self.points)]
            if not is_held_cell.any():
                continue
            shape = self._tape.sources[key].shape
            is_secret = found.setdefault(key, torch.zeros(shape, dtype=torch.bool, device="cpu"))
            by_cell = [elements_by_cell(placement.site, index) for index in indices]
            mark(is_secret, [index[is_held_cell.expand(index.shape[:-1])] for index in by_cell])
        with_copies: dict[int, Tensor] = {}
        for key, is_secret in found.items():
            for copy in self._tape.copies_of(key):
                with_copies[copy] = is_secret | with_copies.get(copy, is_secret)
        return with_copies

    def _may_read(self, site: Site, key: int) -> bool:
        return any(key in self._tape.may_be_read_by(t) for t in (_density(site), _scale(site)))

    def _read_in_python(self) -> ValueError:
        return ValueError(
            f"folds cannot hold out values of '{self._statement(self._data[0].site)}', because "
            "make, the model or the guide reads them in Python, as float(y.mean()), y.numpy() or "
            "an if does. Each fold's fit could then depend on the values that it is scored on. Put "
            "a constant there, or pass test data in place of folds."
        )

    def _leak(self, leaking: list[Site], key: int, is_secret: Tensor) -> ValueError:
        """The refusal, with the cure that fits the way by which the values reach the sites."""
        # The user knows the model's names, and may not know those of a guide's auxiliary sites.
        site = next((site for site in leaking if not site.in_guide), leaking[0])
        reached = self._tape.reach(key, is_secret, list(self._parameters.values()))
        started_from = [
            n for n, cells in zip(self._parameters, reached, strict=True) if cells.any()
        ]
        if started_from:
            reader, cure = f"The initial value of '{started_from[0]}'", "Start it from a constant"
        elif leaking[0].in_guide or site.name in self._plan.description.amortised:
            reader = f"The guide of '{site.name}'"
            cure = f"Let the guide keep what it learns in parameters. {_FOR_A_SERIES}"
        elif site.kind in (Kind.LATENT, Kind.ENUMERATED):
            reader = f"The prior of '{site.name}'"
            cure = f"Give the prior constants. {_FOR_A_SERIES}"
        else:
            reader = f"'{site.name}', at points that train,"
            cure = (
                "If the model centres, scales or sorts the outcomes, do that beforehand with "
                f"constants. {_FOR_A_SERIES}"
            )
        return ValueError(
            f"{reader} reads values that a fold holds out, so their score would not be held-out. "
            f"{cure}. Or pass test data in place of folds."
        )


def mark(flags: Tensor, indices: list[Tensor]) -> None:
    """Set the flags at these indices, and all along a dim on which some element reads MANY."""
    if not indices:
        flags.fill_(True)
        return
    is_read = indices[0] != NONE
    along_dims = [index[is_read] for index in indices]
    if is_read.any():
        flags[tuple(slice(None) if (index == MANY).any() else index for index in along_dims)] = True


def _density(site: Site) -> Tensor:
    assert site.log_prob is not None
    return site.log_prob


def _scale(site: Site) -> Tensor:
    """A weight for each cell may read the data too."""
    return site.scale if isinstance(site.scale, Tensor) else _density(site)


def counted_cells(site: Site, masks: Masks) -> Tensor:
    """Where the site's density counts in the fold's training."""
    counts = torch.ones((), dtype=torch.bool, device="cpu")
    if site.present is not None:
        counts = site.present.cpu()
    if site.name in masks.of_sites:
        counts = counts & masks.of_sites[site.name].counts.cpu()
    return counts
