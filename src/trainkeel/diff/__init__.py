"""`trainkeel diff`: how two runs were set up, and the first step at which they differ."""
