"""The cells of a site, and the points that they are part of."""

import pytest
import torch

from pyro_pac2m.points.roles import Placement, Role
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.cells import elements_by_cell, point_of_each_cell, present_cells


def test_cells_leave_out_enumerated_values_and_are_present_in_any_particle():
    log_prob = torch.arange(12.0).view(2, 2, 3)  # particles, enumerated values, rows
    present = torch.tensor([[[True, False, False]], [[False, True, False]]]).expand(2, 2, 3)
    site = Site("y", False, Kind.FACTOR, (), log_prob, present=present, enum_ids=(0,))
    assert present_cells(site).tolist() == [[True, True, False]]
    assert elements_by_cell(site, log_prob).tolist() == [[[0.0], [1.0], [2.0]]]


def test_a_site_without_cells_or_points_is_refused_by_name():
    site = Site("y", False, Kind.OBSERVED, ())
    with pytest.raises(ValueError, match="'y' has no density"):
        present_cells(site)
    with pytest.raises(ValueError, match="'y' is not part of any point"):
        point_of_each_cell(Placement(site, Role.DATA, ()), points=None)
