"""A pretrained language model that trains only a LoRA adapter, through peft."""

from typing import Any

import peft
from pydantic import PositiveInt
from safetensors.torch import load_file
from torch import nn

from starter.torch.hf_export import export_folders, trained_tokenizer
from starter.torch.pretrained import DType, language_model
from trainkeel import UsageError
from trainkeel.engine import LiveRun


def lora(
    name: str,
    input_shape: tuple[int, ...] | None = None,
    num_classes: int | None = None,
    rank: PositiveInt = 8,
    alpha: PositiveInt = 16,
    dropout: float = 0.0,
    layers: list[str] | str = "all-linear",
    dtype: DType = "float32",
    config: dict[str, Any] | None = None,
) -> nn.Module:
    """If `name` is an adapter, that one trains on. An adapter is in float32, whatever `dtype`."""
    model = language_model(name, input_shape, num_classes, dtype, config or {})
    layers = [layers] if isinstance(layers, str) and layers != "all-linear" else layers
    if isinstance(model, peft.PeftModel):
        saved = vars(model.active_peft_config)
        for key, given, default, own in (
            ("rank", rank, 8, saved.get("r")),
            ("alpha", alpha, 16, saved.get("lora_alpha")),
            ("dropout", dropout, 0, saved.get("lora_dropout")),
            ("layers", sorted(layers), sorted("all-linear"), sorted(saved["target_modules"] or ())),
        ):
            if given not in (default, own):
                raise UsageError(f"The adapter {name} has its own {key}. Leave model.{key} out.")
        return model
    # peft passes over a name that matches nothing, as long as another does.
    known = [path for path, module in model.named_modules() if hasattr(module, "weight")]
    for layer in [] if isinstance(layers, str) else layers or [""]:
        if not any(f".{path}".endswith(f".{layer}") for path in known):
            names = ", ".join(sorted({path.rpartition(".")[2] for path in known}))
            raise UsageError(f"model.layers: {name} has no {layer!r}. Choose from {names}.")
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    adapter = peft.LoraConfig(
        task_type=task, r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=layers
    )
    try:
        return peft.get_peft_model(model, adapter).train()
    except ValueError as error:
        raise UsageError(f"peft can't adapt {name}: {error} Set model.layers.") from None


class ExportAdapter:
    """Writes the final and the best adapter as peft saves them, with the tokenizer."""

    def on_start(self, run: LiveRun) -> None:
        if not isinstance(run.state["model"], peft.PeftModel):
            raise UsageError("hooks=adapter needs model=lora.")

    def on_finish(self, run: LiveRun) -> None:
        for weights, folder in export_folders(run, "adapter"):
            model = run.state["model"]
            model.save_pretrained(
                folder, state_dict=load_file(weights), save_embedding_layers=False
            )
            if tokenizer := trained_tokenizer(run):
                tokenizer.save_pretrained(folder)
