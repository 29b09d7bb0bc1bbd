"""Kauldron as a backend, and the safety layers as drop-ins for a plain Kauldron project."""
