"""Builders for the user's own files: `data=arrays`, `text`, `table` and `image_folder`."""
