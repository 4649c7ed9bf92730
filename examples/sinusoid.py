"""A Bayesian neural network that assumes noise 1, on a sinusoid with noise 1 and with noise 10."""

from functools import partial

import matplotlib.pyplot as plt
import torch

from figures import draw_bands, panel_row, save
from pyro_pac2m import compare
from toys import narrow_guide, network, paper_losses, sinusoid_data

BATCH = 500


def make():
    return network, narrow_guide(network)


def main(num_steps=5000, lr=0.01):
    torch.manual_seed(0)
    figure, rows = plt.subplots(
        2, 4, figsize=(13, 6), sharex=True, sharey="row", layout="constrained"
    )
    for row, noise in zip(rows, (1, 10), strict=True):
        (x, y), test = sinusoid_data(noise), sinusoid_data(noise)
        result = compare(
            make, (x, y, BATCH), test, losses=paper_losses(), num_steps=num_steps, lr=lr
        )
        panel_row(row, f"noise {noise}", result, partial(draw_bands, x=x, y=y))
    rows[0, 0].legend()
    save(figure, "sinusoid")


if __name__ == "__main__":
    main()
