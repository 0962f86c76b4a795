"""Every failure that bad input can cause. Each leaves the context exactly as it was."""


class Error(Exception):
    """The base of everything refengine raises on purpose."""


class ModelError(Error):
    """A model cannot be found, read, converted or run."""

    def __init__(self, reason: str, file: object = None) -> None:
        super().__init__(reason if file is None else f"{file}: {reason}")
        self.reason = reason


class InvalidBatch(Error):
    """A batch breaks a rule of `llama_decode`, which would return -1."""


class CacheFull(Error):
    """A batch does not fit in the free cells. `llama_decode` would return 1."""


class InvalidArgument(Error, ValueError):
    """An option, a sequence id or a kernel's operand is out of range."""


class StateError(Error):
    """A saved state is damaged or belongs to another model or cache."""
