# Samples completions of data=prompts, and makes those with a higher reward likelier.
_target_: starter.torch.grpo.GRPO
_framework_: torch
_needs_: {transformers: transformers}
tokenizer: ${oc.select:data.tokenizer,null}
reward: # a function of a completion and its prompt's line. Further arguments go beside _target_
  _target_: starter.rewards.right_number
  _partial_: true
group_size: 8 # completions of each prompt
max_new_tokens: 256 # the most in a completion
temperature: 1.0
beta: 0.0 # the weight of the KL divergence from the model as it starts
