"""SmolVLA and π0.5, from lerobot's and openpi's checkpoints.

The forward pass is our own, for speed and so that hooks always fire. lerobot's classes are its
reference in the tests.
"""
