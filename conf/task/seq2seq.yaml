# An encoder-decoder's own loss on data=seq2seq. Evaluates chrf and exact_match of what it writes.
_target_: starter.torch.seq2seq.Seq2Seq
_framework_: torch
_needs_: {transformers: transformers}
tokenizer: ${oc.select:data.tokenizer,null}
max_new_tokens: 128 # the most that it writes for a prompt
num_beams: 1
