"""Three networks that assume noise 1, on the noisy sinusoid and on data with two modes."""

from functools import partial

import matplotlib.pyplot as plt
import torch
from pyro.infer.autoguide import init_to_sample

from figures import panel_row, save
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, compare
from toys import grid, network, sinusoid_data, two_modes_data

BATCH = 500
LOSSES = {
    "MAP": PAC2Bayes(variance_weight=0),
    "PAC²": PAC2Bayes(tight=False),
    "PAC²_T": PAC2Bayes(),
    "PACmBayes": PACmBayes(),
}


def make():
    return network, AutoEnsemble(network, 3, init_loc_fn=init_to_sample)


def draw_members(axes, fit, x, y):
    axes.plot(x[::10], y[::10], ".", color="grey", markersize=2)
    means = fit.predict((grid(200),), num_samples=50)["mean"].reshape(50, -1)
    axes.plot(grid(200), means.unique(dim=0).T)


def main(num_steps=5000, lr=0.01):
    torch.manual_seed(0)
    figure, rows = plt.subplots(
        2, 4, figsize=(13, 6), sharex=True, sharey="row", layout="constrained"
    )
    problems = {"sinusoid": partial(sinusoid_data, 10), "two modes": two_modes_data}
    for row, (title, simulate) in zip(rows, problems.items(), strict=True):
        x, y = simulate()
        result = compare(make, (x, y, BATCH), simulate(), losses=LOSSES, num_steps=num_steps, lr=lr)
        panel_row(row, title, result, partial(draw_members, x=x, y=y))
    save(figure, "ensembles")


if __name__ == "__main__":
    main()
