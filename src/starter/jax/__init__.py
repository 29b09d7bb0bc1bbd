"""Models and tasks for backend=jax and backend=kauldron."""
