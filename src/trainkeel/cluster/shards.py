from trainkeel.cluster.merging import fetch as fetch
