# Text for task=language_model.
_target_: trainkeel.data.readers.text.text
path: null # a file, a folder, a glob or a list; by default, the language reference that Python ships
column: text # the field of JSONL, JSON or Parquet that holds a document; null reads any file as text
mask_documents: false # let no token attend to an earlier document
documents: starter.data.documents.Documents # the code that those two keys need
eval_path: null # text to evaluate on; by default valid.txt, or else the end of the text is held out
eval_fraction: 0.1 # how much of it
seq_len: 128 # tokens in an example
tokenizer: null # a Hugging Face name or folder, such as distilbert/distilgpt2; by default, bytes
encoding: null # such as cp1251; UTF-8, UTF-16 and Windows-1252 are recognised
workers: 0 # processes that read for each rank; they help a slow source, and change no result
