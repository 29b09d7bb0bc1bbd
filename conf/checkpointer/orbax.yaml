defaults: [none, _self_]

store:
  _target_: trainkeel.backends.jax.orbax.OrbaxStore
  _framework_: jax
  # Both are quicker on large jobs, and put more work on the devices during a save.
  replica_parallel: false # replicas share the writing of a replicated array
  pinned_host_transfer: false
