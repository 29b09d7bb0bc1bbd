# Text from a language model after each evaluation, on the console and as `samples` in the loggers.
samples:
  _target_: starter.hooks.samples.Samples
  prompt: "\n" # what the model continues
  tokens: 200 # how many it adds
  temperature: 0.8 # 0 always takes the likeliest token
  tokenizer: ${oc.select:data.tokenizer,null} # by default the data's, or else bytes
