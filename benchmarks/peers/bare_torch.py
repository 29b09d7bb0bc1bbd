"""Eager steps with fused AdamW, and one host read for each logged row."""

import itertools
import sys

import numpy as np
import torch
from safetensors.torch import load_file

from starter.torch.mlp import MLP
from starter.torch.transformer import Transformer
from benchmarks.marks import mark
from benchmarks.workloads import LR, WEIGHT_DECAY, WORKLOADS, load


def main(name: str, data: str, weights: str) -> None:
    torch.set_flush_denormal(True)
    if on_gpu := torch.cuda.is_available():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    device = "cuda" if on_gpu else "cpu"
    work, (inputs, labels, order) = WORKLOADS[name], load(data)
    model = {"mlp": MLP, "transformer": Transformer}[name](**work.model_arguments).to(device)
    model.load_state_dict(load_file(weights))
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)

    def send(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if on_gpu else tensor

    total = torch.zeros((), device=device)
    for step, rows in enumerate(itertools.cycle(order), 1):
        x, y = send(inputs[rows]), send(labels[rows]).long()
        logits = model(x.float().div_(255) if name == "mlp" else x)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
        if step % work.log_every == 0:
            mark("train", step=step, loss=total.item() / work.log_every)
            total.zero_()


if __name__ == "__main__":
    main(*sys.argv[1:])
