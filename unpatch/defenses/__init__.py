"""The defenses, one file or folder each, and what the engine offers to all of them."""
