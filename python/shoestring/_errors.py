"""The exceptions. A call that raises one changes no state."""


class Error(ValueError):
    """Any bad input, and the base class of shoestring's other errors.

    The message names the cause and, where there is one, the tensor. A call that raises one of these
    errors has changed no state.

    Examples:
        >>> import shoestring
        >>> try:
        ...     shoestring.Sender(ratio=100, snr=20)  # two budgets
        ... except shoestring.Error as error:
        ...     print(isinstance(error, ValueError))
        True
    """


class CorruptPacket(Error):
    """The bytes are cut short or damaged, or are not a packet or a saved state at all.

    Examples:
        >>> import numpy as np, shoestring
        >>> packet = shoestring.pack({"w": np.ones(100)})
        >>> shoestring.unpack(packet[:-1])
        Traceback (most recent call last):
        shoestring.CorruptPacket: ...
    """


class WrongBase(Error):
    """The base is missing, is not the one that the packet was made against, or lacks a tensor.

    The message names a tensor that differs, if the packet allows that. A checkpoint's packet does,
    and an exact packet mostly does for the tensors that it changes.

    Examples:
        >>> import numpy as np, shoestring
        >>> old, new = {"w": np.zeros(100)}, {"w": np.ones(100)}
        >>> shoestring.unpack(shoestring.pack(new, base=old), base=new)
        Traceback (most recent call last):
        shoestring.WrongBase: ...
    """


class BudgetTooSmall(Error):
    """The budget cannot be met.

    For a packet, the cap has no room for the headers, the tensors that must travel exactly, and a
    quantizer's scales. For `fit_memory` and `Shampoo`, no plan fits the memory.

    Args:
        message: What did not fit.
        minimum: Becomes the attribute of that name.

    Attributes:
        minimum: The smallest `max_bytes` or `budget` with which the same call succeeds.

    Examples:
        >>> import numpy as np, shoestring
        >>> counts = {"counts": np.arange(1000) ** 2}  # integers are always exact
        >>> try:
        ...     shoestring.pack(counts, max_bytes=50)
        ... except shoestring.BudgetTooSmall as error:
        ...     len(shoestring.pack(counts, max_bytes=error.minimum)) <= error.minimum
        True
    """

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[type["BudgetTooSmall"], tuple[str, int]]:
        return type(self), (str(self), self.minimum)


class NonFinite(Error):
    """A NaN or an infinity would enter a residual, a mean or an optimizer's state.

    `Sender` and `Aggregator` raise it for such a value unless the base has the same one.
    `Aggregator` also raises it for such a value in an extra, and for a change to one in the base.
    The function `pack` does not raise it: it sends that tensor exactly.

    Examples:
        >>> import numpy as np, shoestring
        >>> shoestring.Sender().pack({"w": np.array([1.0, np.nan])})
        Traceback (most recent call last):
        shoestring.NonFinite: ...
    """


class StoreError(Error):
    """A store cannot be read or written, or a file in it is missing or damaged.

    Nothing is lost, and a later call may succeed. After a `publish` that has raised this, the
    replica has moved on, and its patch goes to the store with the next one.

    Examples:
        >>> import numpy as np, pathlib, shoestring
        >>> pathlib.Path("file").touch()
        >>> shoestring.Publisher({"w": np.zeros(3)}, store="file")
        Traceback (most recent call last):
        shoestring.StoreError: ...
    """


class Unsupported(Error):
    """The input is well formed, but shoestring cannot take it.

    It is a value that cannot be packed, a packet that would cost its reader too much memory or
    work, or a packet from a newer shoestring.

    Examples:
        >>> import numpy as np, shoestring
        >>> packet = shoestring.pack({"w": np.zeros(1000)})
        >>> shoestring.unpack(packet, max_decoded_bytes="1kB")
        Traceback (most recent call last):
        shoestring.Unsupported: ...
    """
