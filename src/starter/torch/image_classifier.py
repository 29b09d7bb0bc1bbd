"""A pretrained network from timm with a new head, for task=classify."""

import timm
import torch
from torch import nn

from trainkeel import UsageError


def from_timm(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The model itself, with no wrapper, so that the export has the names that timm expects."""
    if len(input_shape) != 3 or input_shape[2] != 3:
        raise UsageError(
            f"{name} needs colour images of shape (height, width, 3), not {input_shape}. "
            "Use data=image_folder with data.channels=3, which also reads grey files."
        )
    try:
        model = timm.create_model(name, pretrained=True, num_classes=num_classes)
    except Exception as error:  # timm, the hub and the network each raise their own kinds
        raise UsageError(
            f"Can't load model.name={name}: {str(error).splitlines()[0]} Give a name from "
            "timm.list_pretrained(), or local-dir:FOLDER."
        ) from None
    trained_with = model.pretrained_cfg
    side = trained_with["input_size"][-1]
    if trained_with.get("fixed_input_size") and input_shape[0] != side:
        raise UsageError(f"{name} takes only images of {side} pixels a side. Set data.size={side}.")
    for key in ("mean", "std"):
        model.register_buffer(f"pixel_{key}", torch.tensor(trained_with[key]), persistent=False)
    model.register_forward_pre_hook(_as_in_pretraining)
    return model


def _as_in_pretraining(model: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """The task gives pixels from 0 to 1, with their channels last."""
    return ((inputs[0] - model.pixel_mean) / model.pixel_std).permute(0, 3, 1, 2)
