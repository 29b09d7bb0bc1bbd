"""Hydra's multirun, with a fresh process, a folder and a record for each job."""
