"""The regression of data_parallel.py under Lightning, on two processes."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from data_parallel import ROWS, make_module_and_data


class Training(lightning.LightningModule):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def training_step(self, batch):
        loss = self.module(*batch)
        self.log("log_predictive", self.module.elbo.terms.log_predictive / ROWS, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def main(epochs=5):
    module, x, y = make_module_and_data()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Training(module), DataLoader(TensorDataset(x, y), 100, shuffle=True))
    print(f"process {trainer.global_rank}: weight {module.guide.median()['weight']}")


if __name__ == "__main__":
    main()
