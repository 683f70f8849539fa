"""The attacks, one file each, and the optimiser and the placement that they share."""
