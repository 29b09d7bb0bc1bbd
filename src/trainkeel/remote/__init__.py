"""`run.remote`: a copy of the run folder on object storage, from which any machine can continue."""
