"""Errors, typed by who can mend them."""


class FoveateError(Exception):
    """Base of every error that Foveate raises on purpose."""


class UserError(FoveateError):
    """The config, data or reward code is wrong. The message names the cause and the mend."""


class BadRow(UserError):
    """One row cannot be used. A run skips it, names it and counts it."""


class InfrastructureError(FoveateError):
    """A process died, a deadline passed or a transfer went wrong."""


class Unrecoverable(InfrastructureError):
    """A restart would not mend it, so the run ends."""


class ObjectsLost(InfrastructureError):
    """Images are gone from the object store. The process that missed them is not to blame."""


class Undelivered(InfrastructureError):
    """An engine did not take an update. The learners are sound, and still in step."""


class ParityError(FoveateError):
    """The engines and the learners no longer compute the same policy."""
