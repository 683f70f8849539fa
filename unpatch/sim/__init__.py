"""LIBERO: assets, tasks, resets, stepping and rendering."""
