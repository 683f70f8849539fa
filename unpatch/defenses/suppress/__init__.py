"""Detect and Suppress: a probe notices the patch, and one SAE feature is then subtracted."""
