"""The same training, written without trainkeel. Each runs until it is killed."""
