"""Drawing and saving, shared by the examples."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch


def save(figure, name):
    path = Path("figures", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    plt.close(figure)
    print(f"Saved {path}")


def draw_bands(axes, fit, x, y):
    """The data, and two deviations of the predictive and of the mean function."""
    grid = torch.linspace(x.min(), x.max(), 200)
    draws = fit.predict((grid,), num_samples=300)
    axes.plot(x[:: len(x) // 1000 + 1], y[:: len(x) // 1000 + 1], ".", color="grey", markersize=2)
    for site, colour, label in [("y", "C0", "predictive"), ("mean", "C1", "parameters")]:
        values = draws[site].reshape(-1, len(grid))
        centre, spread = values.mean(0), 2 * values.std(0)
        axes.fill_between(
            grid, centre - spread, centre + spread, color=colour, alpha=0.45, lw=0, label=label
        )


def panel_row(row, title, result, draw):
    """One panel for each loss of a comparison, with its held-out score."""
    print(title, result.table[["mlpd", "coverage_90"]].round(2), sep="\n")
    for axes, (name, fit) in zip(row, result.fits.items(), strict=True):
        draw(axes, fit)
        axes.set_title(f"{name}: {result.table.loc[name, 'mlpd']:.2f}")
    row[0].set_ylabel(title)
