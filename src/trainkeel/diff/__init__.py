"""`trainkeel diff`: how two runs were set up differently, and the step at which they part."""
