"""A variational autoencoder on noisy pictures of bars. Each picture and its code are one point."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import PAC2Bayes, compare

SIDE, CODE, TRAIN_SIZE = 5, 6, 2000


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(SIDE**2, 64), nn.Tanh(), nn.Linear(64, 2 * CODE))
        self.decoder = nn.Sequential(nn.Linear(CODE, 64), nn.Tanh(), nn.Linear(64, SIDE**2))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("pictures", TRAIN_SIZE, subsample_size=len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(CODE), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, -1)
        with pyro.plate("pictures", TRAIN_SIZE, subsample_size=len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


def make():
    vae = VAE()
    return vae.model, vae.guide


def bars(count):
    rows, columns = torch.rand(2, count, SIDE) < 0.2
    picture = rows[:, :, None] | columns[:, None, :]
    return (picture ^ (torch.rand(picture.shape) < 0.02)).flatten(1).float()


def main(num_steps=2000, lr=0.01):
    torch.manual_seed(0)
    train, test = DataLoader(TensorDataset(bars(TRAIN_SIZE)), 100, shuffle=True), (bars(500),)
    print(PAC2Bayes().explain(*make(), *test), end="\n\n")
    # The encoder serves as the proposal for each test picture's marginal likelihood.
    print(compare(make, train, test, num_steps=num_steps, lr=lr, final_lr=0.001, local="guide"))


if __name__ == "__main__":
    main()
