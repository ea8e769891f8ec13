"""The errors and warnings that users see."""


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and what to do next."""


class FallbackWarning(UserWarning):
    """A call to an optimized model ran the model's own Python code instead of a rewritten graph."""
