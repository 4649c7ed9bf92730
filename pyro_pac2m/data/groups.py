"""Finds each row's group from the argument ``groups``."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.messages import warn


def group_labels(groups: Any, data: Batches, num_rows: int) -> np.ndarray:
    """A label for each row. A Series is matched by its index, and a name is found in the data."""
    args, kwargs = data.given or ((), {})
    values = (*args, *kwargs.values())
    tables = [v for v in values if isinstance(v, pd.DataFrame | pd.Series) and len(v) == num_rows]
    if isinstance(groups, str):
        found = [kwargs[groups]] if groups in kwargs else []
        found += [frame[groups] for frame in map(pd.DataFrame, tables) if groups in frame]
        if not found:
            raise ValueError(
                f"groups={groups!r} is no column or keyword of {data.name}. Pass the labels "
                f"themselves, as in groups=frame[{groups!r}]."
            )
        groups = found[0]
    elif isinstance(groups, pd.Series) and tables and not groups.index.equals(tables[0].index):
        groups = _matched(groups, tables[0].index, data.name)
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    labels = labels[:, 0] if labels.shape == (num_rows, 1) else labels
    if labels.shape != (num_rows,) or pd.isna(labels).any():
        raise ValueError(f"groups needs one label, not missing, for each of the {num_rows} rows.")
    return labels


def _matched(groups: pd.Series, index: pd.Index, name: str) -> pd.Series:
    if groups.index.is_unique and index.isin(groups.index).all():
        return groups.loc[index]
    if len(groups) == len(index):
        warn(
            f"groups has another index than {name}, so its labels are paired with the rows by "
            "position. If that is right, pass groups.to_numpy()."
        )
    return groups
