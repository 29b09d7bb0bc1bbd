# A small GPT, for task=language_model. Its context is the data's sequence length.
# tests: experiment=text data.seq_len=16
_target_: starter.${backend.framework}.transformer.Transformer
width: 128
depth: 2
heads: 4
dropout: 0.0
tie_embeddings: false # use the table of tokens as the head too
init_std: null # of the blocks' weights, as in GPT-2; by default the framework draws them
