"""The two errors that the package raises."""


class ModelError(ValueError):
    """The input does not describe a problem that has an answer."""


class ConvergenceError(RuntimeError):
    """The solver stopped without an answer of the accuracy asked for."""
