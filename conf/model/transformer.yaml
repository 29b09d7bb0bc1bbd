# A small GPT, for task=language_model. Its context is the data's sequence length.
_target_: starter.${backend.framework}.transformer.Transformer
width: 128
depth: 2
heads: 4
dropout: 0.0
