# A causal language model from transformers, frozen, with a LoRA adapter from peft.
# tests: experiment=lora hooks=none train.batch_size=2 evaluator.batch_size=2 train.steps=15
_target_: starter.torch.lora.lora
_framework_: torch
_needs_: {peft: lora}
name: HuggingFaceTB/SmolLM2-135M-Instruct # on the Hugging Face Hub or in a folder; or an adapter
rank: 8
alpha: 16 # the adapter's output is scaled by alpha / rank
dropout: 0.0
layers: all-linear # or the ends of their names, such as [q_proj,v_proj]
dtype: float32 # of the frozen weights; or bfloat16, float16, or auto for the checkpoint's own
config: {} # changes to the transformers config, as in +model.config.attention_dropout=0.1
