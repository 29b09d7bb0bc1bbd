"""The rows of the table. Each takes a Bench, and yields its Results."""
