"""The exceptions. A call that raises one changes no state."""


class Error(ValueError):
    """Any bad input. The message names the cause and, where there is one, the tensor."""


class CorruptPacket(Error):
    """The bytes are cut, damaged, or not a packet or saved state at all."""


class WrongBase(Error):
    """The base is missing, is not the packet's own, or does not fit the tensors."""


class BudgetTooSmall(Error):
    """The headers and what must travel exactly do not fit the cap.

    Attributes:
        minimum: The smallest ``max_bytes`` or ``budget`` with which the same call succeeds.
    """

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[type["BudgetTooSmall"], tuple[str, int]]:
        return type(self), (str(self), self.minimum)


class NonFinite(Error):
    """A NaN or an infinity would enter a residual or a mean."""


class Unsupported(Error):
    """The input is well formed, but too large to take, or written by a newer shoestring."""
