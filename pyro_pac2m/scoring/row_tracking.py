"""Reads from a recording what follows the rows: which sites, along which dim, and which points."""

import torch
from torch import Tensor

from pyro_pac2m.points.description import Names
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Layout, Placement
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import NONE
from pyro_pac2m.scoring.cells import data_of_points, elements_by_cell, point_of_each_cell
from pyro_pac2m.scoring.plan import Located
from pyro_pac2m.scoring.recording import Recording

#: Where the search for a point's first row starts.
_BEYOND_ALL_ROWS = 2**62
#: A site that does not sum over the rows agrees within this with its value on twice as many. It is
#: loose, since a product of matrices rounds differently there.
_SAME_VALUES = {"rtol": 1e-3, "atol": 1e-6}


def grown_sites(recording: Recording) -> tuple[Names, Names]:
    """The sites of which more rows give more, and those among them that a loop makes anew."""
    if recording.doubled is None:
        return frozenset(), frozenset()
    places = {
        site.name: recording.recorder.statements[site.name].place for site in recording.modelled
    }
    with_new_sites = {
        place for name, place in recording.doubled_places.items() if name not in places
    }
    in_loops = frozenset(name for name, place in places.items() if place in with_new_sites)
    sizes = {site.name: site.size for site in recording.doubled}
    return in_loops | {s.name for s in recording.modelled if sizes.get(s.name) != s.size}, in_loops


def row_dims(recording: Recording, of_points: Names) -> tuple[dict[tuple[str, str], int], Names]:
    """The plan's ``row_dims`` and ``of_all_rows``, from the dims that grow with the rows.

    :param of_points: The data sites, and the latents that belong to one point.
    """
    dims, of_all_rows = {}, set()
    doubled = {site.name: site for site in recording.doubled or ()}
    for site in recording.modelled:
        twice = _tensors(doubled[site.name]) if site.name in doubled else {}
        for key, tensor in _tensors(site).items():
            axes = range(1 - tensor.dim(), 0)
            if key in twice and twice[key].dim() == tensor.dim():
                found = [d for d in axes if twice[key].shape[d] != tensor.shape[d]]
                may_be_sum = not found and site.kind is Kind.DENSITY and key == "value"
                pairs_rows = len(found) > 1
                if pairs_rows or (may_be_sum and not _close(tensor, twice[key])):
                    of_all_rows.add(site.name)
            elif recording.doubled is None and (
                site.name in of_points or site.kind is Kind.DENSITY
            ):
                # The model has the size of a batch written into it.
                found = [d for d in axes if tensor.shape[d] == recording.num_rows]
            else:
                continue
            if found:
                dims[site.name, key] = found[0]
    return dims, frozenset(of_all_rows)


def locate(recording: Recording, layout: Layout) -> Located:
    """For each point of the recorded run's layout, the rows of the arguments that it observes."""
    recorder, points = recording.recorder, assemble(layout, 1)
    tape = recorder.tape
    arrays_of_rows = [
        key for key in recorder.row_keys if len(tape.sources[key]) == recording.num_rows
    ]
    spans = RowSpans(points)
    data = data_of_points(recording.modelled, points)
    shown, everything = [shown_by(p.site) for p in data], torch.tensor(True, device="cpu")
    for key in arrays_of_rows:
        # One pass tells whether the many that find the rows are needed.
        if any(is_read.any() for is_read in tape.reach(key, everything, shown)):
            for placement, rows in zip(data, tape.owners(key, 0, shown), strict=True):
                spans.add(placement, rows)
    return spans.located()


def shown_by(site: Site) -> Tensor:
    """The tensor in which a data site shows its data: its value, or for a factor its log-prob."""
    tensor = site.log_prob if site.value is None else site.value
    assert tensor is not None
    return tensor


class RowSpans:
    """Collects for each point the first and the last row that its cells read."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self._last = torch.full(points.weight.shape, NONE, device="cpu")
        self._first = torch.full(points.weight.shape, _BEYOND_ALL_ROWS, device="cpu")

    def add(self, placement: Placement, rows: Tensor) -> None:
        """Take in a data site.

        :param rows: For each element of :func:`shown_by` the site, its row, or a negative number.
        """
        rows = elements_by_cell(placement.site, rows)
        point = point_of_each_cell(placement, self._points)[..., None].expand(rows.shape)
        point, rows = point[rows >= 0], rows[rows >= 0]
        self._first.scatter_reduce_(0, point, rows, "amin")
        self._last.scatter_reduce_(0, point, rows, "amax")

    def located(self) -> Located:
        """The spans of all points, from the sites that have been added."""
        first = self._first.where(self._last >= 0, NONE)
        return Located(self._points.weight.cpu() > 0, first, self._last)


def _tensors(site: Site) -> dict[str, Tensor]:
    return site.extras | ({} if site.log_prob is None else {"log_prob": site.log_prob})


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.detach(), second.detach(), equal_nan=True, **_SAME_VALUES)
