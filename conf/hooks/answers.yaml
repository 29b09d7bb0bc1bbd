# A chat model's answers after each evaluation, on the console and as `answers/N` in the loggers.
answers:
  _target_: starter.hooks.answers.Answers
  _needs_: {transformers: chat}
  tokenizer: ${data.tokenizer}
  count: 2 # prompts, from the start of the eval set
  tokens: 32 # the most in an answer
