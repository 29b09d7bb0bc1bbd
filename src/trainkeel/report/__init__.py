"""`trainkeel report`: a table, a page and a CSV, from run folders alone."""
