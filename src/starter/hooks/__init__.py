"""Hooks, which work on every backend. See docs/hooks.md."""
