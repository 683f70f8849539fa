"""Reads frames from the demonstration data sets that people have."""
