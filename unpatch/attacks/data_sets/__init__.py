"""Reads frames from demonstration data sets in the LeRobot, HDF5 and RLDS formats."""
