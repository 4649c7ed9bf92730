"""Bayesian linear regression that assumes noise 1, on data with noise 1 and with noise 5."""

from functools import partial

import matplotlib.pyplot as plt
import torch
from pyro.infer.autoguide import AutoMultivariateNormal

from figures import draw_bands, panel_row, save
from pyro_pac2m import compare
from toys import line, line_data, paper_losses


def make():
    return line, AutoMultivariateNormal(line)


def main(num_steps=5000, lr=0.01):
    torch.manual_seed(0)
    figure, rows = plt.subplots(
        2, 4, figsize=(13, 6), sharex=True, sharey=True, layout="constrained"
    )
    for row, noise in zip(rows, (1, 5), strict=True):
        (x, y), test = line_data(noise), line_data(noise, size=10_000)
        result = compare(make, (x, y), test, losses=paper_losses(), num_steps=num_steps, lr=lr)
        panel_row(row, f"noise {noise}", result, partial(draw_bands, x=x, y=y))
    rows[0, 0].legend()
    save(figure, "line")


if __name__ == "__main__":
    main()
