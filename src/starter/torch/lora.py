"""A pretrained language model that trains only a LoRA adapter, through peft."""

import logging

import peft
from pydantic import PositiveInt
from safetensors import safe_open
from torch import nn

from starter.torch.pretrained import causal_lm
from trainkeel import UsageError
from trainkeel.engine import LiveRun

log = logging.getLogger(__name__)


def lora(
    name: str,
    input_shape: tuple[int, ...],
    num_classes: int,
    rank: PositiveInt = 8,
    alpha: PositiveInt = 16,
    dropout: float = 0.0,
    layers: list[str] | str = "all-linear",
) -> nn.Module:
    base = causal_lm(name, input_shape, num_classes)
    # peft passes over a name that matches nothing, as long as another does.
    known = [path for path, module in base.named_modules() if hasattr(module, "weight")]
    layers = [layers] if isinstance(layers, str) and layers != "all-linear" else layers
    for layer in [] if isinstance(layers, str) else layers or [""]:
        if not any(f".{path}".endswith(f".{layer}") for path in known):
            names = ", ".join(sorted({path.rpartition(".")[2] for path in known}))
            raise UsageError(f"model.layers: {name} has no {layer!r}. Choose from {names}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=layers
    )
    model = peft.get_peft_model(base, config)
    model.register_forward_hook(lambda _model, _inputs, output: getattr(output, "logits", output))
    return model.train()


class ExportAdapter:
    """Writes the final and the best adapter as peft saves them."""

    def on_start(self, run: LiveRun) -> None:
        if not isinstance(run.state["model"], peft.PeftModel):
            raise UsageError("hooks=adapter needs model=lora.")

    def on_finish(self, run: LiveRun) -> None:
        """From the run's exports, where the weights are whole however they were sharded."""
        for export, name in (("model", "adapter"), ("best", "best_adapter")):
            file, folder = run.path / f"{export}.safetensors", run.path / "exports" / name
            if run.rank == 0 and file.exists():
                with safe_open(file, "pt") as opened:
                    keys = [key for key in opened.keys() if ".lora_" in key]  # noqa: SIM118
                    weights = {key: opened.get_tensor(key) for key in keys}
                run.state["model"].save_pretrained(
                    folder, state_dict=weights, save_embedding_layers=False
                )
                log.info(f"Wrote {folder}, for PeftModel.from_pretrained.")
