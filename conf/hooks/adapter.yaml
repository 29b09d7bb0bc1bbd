# Writes the adapter of model=lora to exports/adapter, and the best step's to exports/best_adapter.
adapter:
  _target_: starter.torch.lora.ExportAdapter
  _framework_: torch
  _needs_: {peft: lora}
