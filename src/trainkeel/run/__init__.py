"""The run folder and the files in it. docs/run-folder.md describes their formats."""
