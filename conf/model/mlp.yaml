# input_shape and num_classes come from the data.
_target_: starter.${backend.framework}.mlp.MLP
hidden: [256, 128] # widths
dropout: 0.1
