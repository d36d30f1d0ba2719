"""The errors that interfaces show to users."""


class UserError(Exception):
    """An error that the user can correct. The message says how, in one line."""


class NotFound(UserError):
    """The requested resource does not exist."""


class Conflict(UserError):
    """The request contradicts what is stored."""


class PreconditionFailed(UserError):
    """The resource has changed since the client read it."""


class Unavailable(UserError):
    """The store is down, locked or full, or a queue is full. Retrying is safe."""
