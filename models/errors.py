"""The root of the exception tree. The service maps it to HTTP statuses, and the CLI to exit codes."""

from typing import Any, Self


class ExplorankError(Exception):
    """Base class of errors that the caller can correct. The message gives the cause, then a hint."""


class InputError(ExplorankError, ValueError):
    """Invalid input.

    Parameters
    ----------
    message : str
        What was received and what is expected.
    field : str, optional
        The name or JSON path of the invalid value, such as ``feature_scale[0]``.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.message = message
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.field)

    def with_parent_field(self, path: str) -> Self:
        """Return a copy whose `field` is prefixed with `path`."""
        return type(self)(self.message, f"{path}.{self.field}" if self.field else path)

    @classmethod
    def from_messages(cls, messages: Any) -> Self:
        """Return the first error in the nested `messages` of a marshmallow `ValidationError`."""
        path = ""
        while not isinstance(messages, str):
            if isinstance(messages, dict):
                key, messages = next(iter(messages.items()))
                if key != "_schema":
                    path += f"[{key}]" if isinstance(key, int) else f".{key[:100]}"
            else:
                messages = messages[0]
        return cls(messages, path.removeprefix(".") or None)
