"""Sends real Ctrl-Cs into svi.step, and counts those that leave the process changed.

Each trial runs in a forked process, so that one cannot spoil the next. It needs Linux or macOS.
"""

import os
import random
import signal

import pandas as pd
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.workloads import linear, make_data
from pyro_pac2m import PAC2Bayes
from tests.process_state import process_state

TRIALS = 600


def leaves_something_behind(svi, data, delay):
    before = process_state()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, delay, 1.0)  # again, if Python drops the first
    try:
        while True:
            svi.step(*data)
    except BaseException:
        signal.setitimer(signal.ITIMER_REAL, 0)
        return process_state() != before


def main():
    torch.set_num_threads(1)
    data, rows = make_data(8, 1), []
    for loss in (Trace_ELBO(), PAC2Bayes()):
        pyro.clear_param_store()
        svi = SVI(linear, AutoNormal(linear), pyro.optim.Adam({}), loss)
        svi.step(*data)
        count = 0
        for _ in range(TRIALS):
            delay = random.uniform(0.05, 0.1)
            if not os.fork():
                os._exit(leaves_something_behind(svi, data, delay))
            count += os.wait()[1] != 0
        rows.append({"loss": type(loss).__name__, "interrupts": TRIALS, "left_behind": count})
    write("interrupts", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
