"""The driver's stages and their order."""
