"""The base class of the errors that the user can fix."""


class UserError(Exception):
    """Bad input. The message gives the cause, then the remedy."""
