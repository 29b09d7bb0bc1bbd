# Conversations for task=language_model, with the loss on the answers only.
_target_: starter.data.chat.chat
_needs_: {transformers: chat, jinja2: chat}
path: ??? # a JSONL, JSON or Parquet file, a folder or a list: OpenAI's form, ShareGPT, Alpaca or Dolly
fields: null # other names, as in {question: prompt, answer: completion}; null leaves a field out
eval_path: null # conversations to evaluate on; by default, some of data.path are held out
eval_fraction: 0.1 # how many of them
tokenizer: ??? # a Hugging Face name or folder
template_path: null # a Jinja chat template; by default, the tokenizer's own
seq_len: 1024 # the most tokens in an example. A batch is padded to its longest
pack: false # put several conversations in each row of seq_len tokens, hidden from each other
too_long: truncate # cut a longer example's end off; or drop it, or refuse the file
encoding: null # as for data=text
workers: 0 # processes that read for each rank; they help a slow source, and change no result
