"""The weighted mean of many packets."""

from typing import Any, Literal

from shoestring import _core
from shoestring._arguments import Data, real, to_bytes, unpack_options
from shoestring._arrays import Framework
from shoestring._base import AnyBase, destination_for, open_base


class Aggregator:
    """Takes the weighted mean of many packets, in memory that does not grow with their number.

    All packets must have been made against the same base, or all without one. Without a base, the
    first packet sets the names, and later ones may have other names unless `divisor` is "all".

    Sums are kept in float64. With the divisor "element", means and weights are kept in float32
    instead, unless the tensor is float64.

    Args:
        base: The model that the packets were made against, if any. Plain tensors are not copied, so
            leave them unchanged until `finish`, or give a `Base`.
        divisor: Whose weights a sum is divided by. With "all", it is every sender's, and a sender
            that leaves a tensor out counts as sending the base. With "tensor", it is those of the
            senders whose packets hold that tensor. With "element", it is those of the senders that
            selected or changed that element; integers then go by "tensor".
        framework: As for `unpack`.
        max_decoded_bytes: As for `unpack`.
        threads: As for `pack`.

    Examples:
        >>> import numpy as np, shoestring
        >>> base = {"w": np.zeros(2)}
        >>> total = shoestring.Aggregator(base)
        >>> total.add(shoestring.pack({"w": np.array([4.0, 0.0])}, base, extras={"loss": 2.0}), 3)
        >>> total.add(shoestring.pack({"w": np.array([0.0, 4.0])}, base, extras={"loss": 6.0}), 1)
        >>> total.finish(), total.extras
        ({'w': array([3., 1.])}, {'loss': 3.0})
    """

    def __init__(
        self,
        base: AnyBase = None,
        *,
        divisor: Literal["all", "tensor", "element"] = "all",
        framework: Framework | None = None,
        max_decoded_bytes: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self._destination = destination_for(base, framework)
        self._aggregator = _core.Aggregator(
            open_base(base), str(divisor), unpack_options(max_decoded_bytes, threads)
        )

    def add(self, data: Data, weight: float = 1.0) -> None:
        """Counts a packet towards the mean. If it raises, none of the packet has been counted.

        Args:
            data: A packet, which need not be trusted.
            weight: Its weight, such as the sender's number of examples.

        Raises:
            CorruptPacket: The bytes are cut short or damaged, or are not a packet.
            WrongBase: The packet was made against another base.
            NonFinite: An extra, or a value that differs from the base, is NaN or infinite.
            Unsupported: The packet is over the limit, or is from a newer shoestring.
            Error: The weight is negative or not finite, a name is unknown or missing, or a dtype
                or shape is wrong.
        """
        self._aggregator.add(to_bytes(data), real("weight", weight))

    def finish(self) -> Any:
        """Computes the mean of the packets so far. You may add more, and call it again.

        Returns:
            The base plus the weighted mean difference, or with no base the weighted mean. Integers
            are rounded to the nearest, with ties to even.

        Raises:
            Error: The total weight is zero.
            WrongBase: The base has changed since this Aggregator was made.
        """
        return self._destination(self._aggregator.finish())

    @property
    def extras(self) -> dict[str, Any]:
        """The weighted mean of each numeric extra, among the packets so far that have it.

        Bools count as 0 and 1, and lists go item by item. Text, and lists whose lengths differ, are
        left out.
        """
        return self._aggregator.extras()
