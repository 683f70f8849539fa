"""EDPA's defense: a visual encoder that is fine-tuned against a patch that keeps adapting."""
