# python train.py -m hydra/launcher=slurm hydra.launcher.partition=gpu hydra.launcher.gpus_per_node=4 \
#   hydra.launcher.tasks_per_node=4
# Needs the slurm extra. Each job of the sweep is one element of a job array.
defaults:
  - submitit_slurm

name: trainkeel
partition: null
account: null
nodes: 1
tasks_per_node: 1 # ranks on each node: one for each GPU
gpus_per_node: null
cpus_per_task: null
mem_gb: null # for each node
timeout_min: 240 # of one attempt
signal_delay_s: 120 # the warning before the limit; a step and a save must fit in it
max_num_timeout: 20 # how often a job may reach its limit and be requeued
array_parallelism: 256 # jobs that run at once
stderr_to_stdout: true # one log for each task, in the sweep's .submitit/ folder
additional_parameters:
  requeue: true # some clusters turn it off by default
