"""`mini`, the small policy that comes with unpatch."""
