# With no target nothing is evaluated. The other options build on this.
_target_: null
every: 500 # steps; the last is always evaluated
batch_size: 256 # global
max_examples: null # of each eval set, from its start
final_sets: [] # eval sets, such as [test], that are scored only at the end, on the best checkpoint
predictions: false # write a row an example to evals/<name>/<step>-<key>/predictions.jsonl
