"""Finds each row's group from the argument ``groups``."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches


def named_column(argument: str, name: str, data: Batches, num_rows: int) -> Any:
    """The keyword or column of the data that an argument such as ``groups`` names."""
    kwargs = data.given.kwargs if data.given else {}
    found = [kwargs[name]] if name in kwargs else []
    found += [frame[name] for frame in map(pd.DataFrame, _tables(data, num_rows)) if name in frame]
    if not found:
        raise ValueError(
            f"{argument}={name!r} is no column or keyword of {data.name}. Pass the values "
            f"themselves, as in {argument}=frame[{name!r}]."
        )
    return found[0]


def _tables(data: Batches, num_rows: int) -> list[pd.DataFrame | pd.Series]:
    args, kwargs = data.given or ((), {})
    values = (*args, *kwargs.values())
    return [v for v in values if isinstance(v, pd.DataFrame | pd.Series) and len(v) == num_rows]


def group_labels(groups: Any, data: Batches, num_rows: int) -> np.ndarray:
    """A label for each row. A Series is matched by its index, and a name is found in the data."""
    tables = _tables(data, num_rows)
    if isinstance(groups, str):
        groups = named_column("groups", groups, data, num_rows)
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
