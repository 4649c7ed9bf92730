"""Shapes that several tables share."""

import pandas as pd


def as_grid(cells: pd.Series) -> pd.DataFrame:
    """The first level as rows and the second as columns, each in the order in which it appears."""
    # unstack(sort=False) puts values under the wrong labels in pandas 2.1.
    return cells.unstack().loc[cells.index.unique(0), cells.index.unique(1)]
