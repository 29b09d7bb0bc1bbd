"""What DPO and GRPO share: a language model that is measured against a frozen copy of its start."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from starter.data.prompts import IGNORED
from starter.torch.generation import prepare_to_generate
from starter.torch.hf_export import export_hf
from starter.torch.probes import check_causal
from trainkeel import UsageError
from trainkeel.backends.torch import Descent, LossTask, prepare
from trainkeel.engine import LiveRun
from trainkeel.task import State


class PolicyTask(LossTask):
    """The reference follows from the config and the seed, so it isn't in the state."""

    needs_reference = True

    def init(self, rng: torch.Generator) -> State:
        setup, model = self.setup, self.setup.model()
        if not hasattr(model, "generate"):
            raise UsageError("This task needs model=lora or model=pretrained.")
        if setup.sharding == "replicated":  # to the device, as some kernels run only there
            model = prepare(model, replace(setup, compile=False, remat=False))
        self.try_model(model)
        # Dropout would make the model differ from itself. The outermost modules stay in training
        # mode, since transformers chooses kernels by it, and those for inference have no gradient.
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        for module in model.train().modules():
            module.training = module in (model, base)
        if self.needs_reference:
            shares_base = hasattr(model, "peft_config") and setup.sharding == "replicated"
            shared = {id(p): p for p in model.parameters() if shares_base and not p.requires_grad}
            frozen = copy.deepcopy(model, shared).requires_grad_(False)
            self.reference = prepare(frozen, replace(setup, remat=False))
        model = prepare_to_generate(model, setup)
        return {"model": model, "optimizer": Descent(model, setup)}

    def try_model(self, model: Any) -> None:
        """Gets the model before it is sharded or compiled."""
        check_causal(model, self.setup.data.num_classes)

    def after_init_from(self, state: State) -> State:
        if self.needs_reference:
            raise UsageError(
                "run.init_from would move the model away from its reference, which is model.name. "
                "Set model.name to that run's exports/hf instead."
            )
        return state

    def on_finish(self, run: LiveRun) -> None:
        export_hf(run)


def log_probs(
    model: Any, inputs: torch.Tensor, labels: torch.Tensor, temperature: float = 1.0
) -> tuple[torch.Tensor, Any]:
    """Returns each label's log-probability from the second column on, or 0 for an ignored one.

    It also returns the balancing loss of a mixture of experts, or else 0. That depends on the
    batch, so an evaluation leaves it out.
    """
    config = model.config.get_text_config()
    balancing = getattr(config, "router_aux_loss_coef", 0) if torch.is_grad_enabled() else 0
    routing = {"output_router_logits": True} if balancing else {}
    mask = (inputs != IGNORED).long()
    output = model(input_ids=inputs.clamp(min=0), attention_mask=mask, use_cache=False, **routing)
    logits, targets = output.logits[:, :-1].float() / temperature, labels[:, 1:]
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    aux_loss = getattr(output, "aux_loss", None)
    return -losses.view(targets.shape), 0 if aux_loss is None else balancing * aux_loss
