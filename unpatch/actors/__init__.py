"""Runs episodes and training on Ray. No other package imports Ray."""
