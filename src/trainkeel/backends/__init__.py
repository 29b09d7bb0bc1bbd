"""The only places that import a framework."""
