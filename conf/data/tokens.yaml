# Tokens for task=language_model, in .bin or .npy shards as nanoGPT and llm.c write them.
_target_: starter.data.tokens.tokens
path: ??? # a folder, a file, a glob or a list. Shards named val or test are never trained on
eval_path: null # shards to evaluate on; by default, those
eval_fraction: 0.1 # of the tokens, held out at the end if there are none
seq_len: 128 # tokens in an example
dtype: null # of files with no header, such as uint32; asked for unless they are clearly uint16
vocab_size: null # by default from the tokenizer, meta.pkl, llm.c's header or the largest token
tokenizer: null # the Hugging Face name or folder of the one that made the tokens
mask_documents: false # let no token attend to an earlier document
end_token: null # the number of the token between documents; by default, the tokenizer's or llm.c's
workers: 0 # processes that read for each rank; they help a slow source, and change no result
