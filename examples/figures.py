"""Where the examples put their pictures."""

from pathlib import Path

import matplotlib.pyplot as plt


def save(figure, name):
    path = Path("figures", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    plt.close(figure)
    print(f"Saved {path}")
