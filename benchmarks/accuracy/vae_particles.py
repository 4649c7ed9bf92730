"""What fewer particles keep of the gain in a VAE, on the pictures of bars of examples/vae.py."""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common.records import resume, summarise
from examples import vae
from pyro_pac2m import PAC2Bayes, PACmBayes, compare

LOSSES = {
    "Trace_ELBO": PAC2Bayes(variance_weight=0),
    **{f"PAC2Bayes({count})": PAC2Bayes(count) for count in (2, 4, 8, 16)},
    **{f"PACmBayes({count})": PACmBayes(count, mean_weight=0) for count in (2, 4, 8, 16)},
}


def run(seed):
    torch.manual_seed(seed)
    train = DataLoader(TensorDataset(vae.bars(vae.TRAIN_SIZE)), 100, shuffle=True)
    options = {"num_steps": 2000, "lr": 0.01, "final_lr": 0.001, "local": "guide", "seeds": [seed]}
    return summarise(compare(vae.make, train, (vae.bars(1000),), losses=LOSSES, **options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    torch.set_num_threads(1)
    jobs = [{"seed": seed} for seed in range(parser.parse_args().seeds)]
    print(resume("vae_particles", jobs, run).groupby("loss")["gain"].mean())
