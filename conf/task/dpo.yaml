# Direct preference optimization on data=preferences, against the model as it starts.
_target_: starter.torch.dpo.DPO
_framework_: torch
_needs_: {transformers: transformers}
beta: 0.1 # a larger one keeps the model nearer to its start
