"""The objects that the fourth release stored: those of the third, and what it added.

Run as a script, with that release on the path, this writes the files:

    PYTHONPATH=CHECKOUT:tests python -m release.programs_4 tests/release/format_4

The pickles name the functions of this module, so those must stay as they are.
"""

import sys
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_pac2m as pac
from release import programs_3
from release.programs_2 import table
from release.programs_3 import network, no_guide, trained

with torch.random.fork_rng():
    CONVERTED = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    pac.to_bayesian(CONVERTED, name="converted")


def of_converted(x, y=None):
    mean = CONVERTED(x)[:, 0]
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


ADDED = {
    "fit_of_a_top_level_network": lambda: trained(of_converted, table(), no_guide),
    "served_network": lambda: pac.to_torch(network(), num_samples=3),
}

if __name__ == "__main__":
    from release import programs_4 as named  # so that the pickles do not name __main__

    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    programs_3.OBJECTS |= named.ADDED
    programs_3.store(Path(sys.argv[1]))
