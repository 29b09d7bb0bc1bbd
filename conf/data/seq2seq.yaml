# For task=seq2seq: lines with a prompt and a completion. A prompt is cut to data.seq_len tokens.
defaults: [prompts, _self_]

form: seq2seq
