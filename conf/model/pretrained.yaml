# A causal language model from transformers, for task=language_model. Use its own tokenizer.
# tests: experiment=finetune data.seq_len=8 train.batch_size=2 evaluator.batch_size=2 train.steps=15
_target_: starter.torch.pretrained.causal_lm
_framework_: torch
_needs_: {transformers: transformers}
name: distilbert/distilgpt2 # on the Hugging Face Hub, or a folder that save_pretrained wrote
dtype: float32 # of the weights; or bfloat16, float16, or auto for the checkpoint's own
config: {} # changes to the transformers config, as in +model.config.attention_dropout=0.1
from_scratch: false # start from random weights
