"""Errors that the command line shows as a message, without a traceback."""


class UnpatchError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""
