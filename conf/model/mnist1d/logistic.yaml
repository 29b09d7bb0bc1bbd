# Logistic regression: an MLP with no hidden layer.
_target_: starter.${backend.framework}.mlp.MLP
hidden: []
dropout: 0.0
