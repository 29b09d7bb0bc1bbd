defaults: [none, _self_]

store:
  _target_: trainkeel.backends.torch.dcp.DcpStore
  _framework_: torch
