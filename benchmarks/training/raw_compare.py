"""What ``compare`` costs under "auto" and at its default, on standardised sets of the panel."""

import time
import warnings

import torch

from benchmarks.common.panel_data import SETS, load, maker
from benchmarks.common.records import resume
from pyro_pac2m import compare


def run(name, num_steps):
    options, began = {"num_steps": "auto"} if num_steps == "auto" else {}, time.process_time()
    found = compare(maker(SETS[name][0]), *load(name, 0), progress=False, **options)
    row = {"seconds": time.process_time() - began}
    row["steps"] = sum(len(fit.history) for fit in found.fits.values())
    return [row | found.table["mlpd"].to_dict()]


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    names = "NMES1988", "CPS1985"
    jobs = [{"name": name, "num_steps": steps} for name in names for steps in ("auto", "default")]
    print(resume("raw_compare", jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
