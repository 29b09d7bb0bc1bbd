# Muon for the hidden matrices, and AdamW for the rest: embeddings, the head, norms and biases.
_target_: starter.${backend.framework}.muon.muon
lr: 0.005 # of both, as Muon's update is scaled to the size of AdamW's
weight_decay: 0.1 # decoupled, on all parameters
momentum: 0.95 # Muon's
ns_steps: 5 # Newton-Schulz iterations that orthogonalize its update
b1: 0.9 # AdamW's
b2: 0.95
eps: 1.0e-8
# Further matrices for AdamW. Embedding layers are known by their type.
not_hidden: ["head.*", "*[._]head.*", "classifier.*", "*embed*"]
