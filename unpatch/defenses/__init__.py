"""The defense protocol and the defenses that follow it."""
