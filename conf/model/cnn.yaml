_target_: starter.${backend.framework}.cnn.CNN
channels: [32, 64] # one convolution and pooling for each
hidden: [128] # widths of the layers after them
batch_norm: true
dropout: 0.1
