"""Data sets. They import no framework, so every backend can use them."""
