"""Suppresses an SAE feature that responds to the patch."""
