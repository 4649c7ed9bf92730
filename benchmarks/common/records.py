"""Keeps results as small CSV files, and lets a long benchmark resume from them."""

from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

FOLDER = Path(__file__).parents[1] / "results"


def write(name, table, show=True):
    FOLDER.mkdir(exist_ok=True)
    table.to_csv(FOLDER / f"{name}.csv", index=False, float_format="%.6g")
    if show:
        print(table.to_string(index=False))


def read(name):
    path = FOLDER / f"{name}.csv"
    return pd.read_csv(path) if path.exists() else pd.DataFrame()


def resume(name, jobs, run):
    """Call ``run(**job)`` for each job that the file lacks, and add the rows that it returns."""
    for job in tqdm(jobs, desc=name):
        done = read(name)
        if len(done) and (done[list(job)] == pd.Series(job)).all(axis=1).any():
            continue
        rows = pd.DataFrame([job | row for row in run(**job)])
        write(name, pd.concat([read(name), rows]), show=False)
    return read(name)


def summarise(comparison):
    """A comparison's rows: the score per point, the paired gain, and what the verdict says."""
    points = len(comparison.pointwise)
    return [
        {
            "loss": name,
            "mlpd": row["mlpd"],
            "gain": row["elpd_diff"] / points,
            "gain_se": row["dse"] / points,
            "rmse": row.get("rmse"),
            "crps": row.get("crps"),
            "status": row["status"],
            "wins": name in comparison.winners,
            "harms": comparison.harm(name) is not None,
        }
        for name, row in comparison.table.iterrows()
    ]
