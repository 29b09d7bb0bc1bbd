# Prompts for task=grpo, whose reward also gets the other fields of each line.
_target_: starter.data.prompts.prompts
_needs_: {transformers: chat, jinja2: chat}
form: prompts
path: ??? # a file of JSONL, JSON or Parquet, a folder or a list
eval_path: null # lines to evaluate on; by default, some prompts of data.path are held out
eval_fraction: 0.1 # how many of them
fields: null # what the file's own fields are, as in +data.fields.question=prompt
tokenizer: ??? # a Hugging Face name or folder
template_path: null # a Jinja chat template; by default, the tokenizer's own
seq_len: 512 # the most tokens in an example; a longer one is left out
encoding: null # as for data=text
workers: 0 # processes that read for each rank; they help a slow source, and change no result
