"""What attacks and defenses have in common: their keys, their code, and how both reach a worker."""
