# Conversations for task=language_model, with the loss on the answers only.
_target_: starter.data.chat.chat
_needs_: {transformers: chat, jinja2: chat}
path: ??? # a JSONL file, a folder or a list. A line has messages, or prompt and completion, or text
eval_path: null # lines to evaluate on; by default, some of data.path are held out
eval_fraction: 0.1 # how many of them
tokenizer: ??? # a Hugging Face name or folder
template_path: null # a Jinja chat template; by default, the tokenizer's own
seq_len: 1024 # the most tokens in an example. A batch is padded to its longest
too_long: truncate # cut a longer line's end off; or drop the line, or refuse the file
encoding: null # as for data=text
workers: 0 # processes that read for each rank; they help a slow source, and change no result
