"""Lightning with a checkpoint callback, torchmetrics, a CSV logger and its progress bar."""

import sys
import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from starter.torch.mlp import MLP
from benchmarks.marks import mark
from benchmarks.workloads import FOREVER, LR, WEIGHT_DECAY, WORKLOADS, Workload, load


class Classifier(lightning.LightningModule):
    def __init__(self, work: Workload, fused: bool) -> None:
        super().__init__()
        self.work, self.fused = work, fused
        self.model, self.mean_loss = MLP(**work.model_arguments), MeanMetric()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = torch.nn.functional.cross_entropy(self.model(x.float().div_(255)), y)
        self.mean_loss.update(loss.detach())
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        if self.global_step % self.work.log_every == 0:
            loss = self.mean_loss.compute().item()
            self.mean_loss.reset()
            self.log("train/loss", loss, prog_bar=True)
            mark("train", step=self.global_step, loss=loss)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        fused = self.fused or None  # None leaves the choice to torch
        return torch.optim.AdamW(self.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=fused)


def main(name: str, data: str, weights: str, adam: str) -> None:
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
    work, (inputs, labels, order) = WORKLOADS[name], load(data)
    classifier = Classifier(work, fused=adam == "fused")
    classifier.model.load_state_dict(load_file(weights))
    examples = TensorDataset(torch.from_numpy(inputs), torch.from_numpy(labels).long())
    loader = DataLoader(
        examples, batch_sampler=order.tolist(), pin_memory=torch.cuda.is_available()
    )
    trainer = lightning.Trainer(
        devices=1,
        max_steps=FOREVER,
        log_every_n_steps=work.log_every,
        logger=CSVLogger(tempfile.mkdtemp()),
        callbacks=[ModelCheckpoint(every_n_train_steps=FOREVER)],
    )
    trainer.fit(classifier, loader)


if __name__ == "__main__":
    main(*sys.argv[1:])
