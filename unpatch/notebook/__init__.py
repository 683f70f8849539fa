"""Reads a run folder for a notebook. `unpatch.load_run` is the way in."""
