"""`trainkeel replay`: one step of a run, made again and looked into."""
