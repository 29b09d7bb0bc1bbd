"""Models and tasks for backend=torch."""
