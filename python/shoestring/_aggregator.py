"""The weighted mean of many packets."""

from typing import Any, Literal

from shoestring import _core
from shoestring._arguments import Data, real, to_bytes, unpack_options
from shoestring._arrays import Arrays, Destination, Framework, base_to_core


class Aggregator:
    """Averages what `unpack` would give for each packet, in memory that does not grow with them.

    Args:
        base: The model that the packets were made against, if any. It is not copied, so leave it
            unchanged until `finish`.
        divisor: Whose weights a sum is divided by: "all" senders, the senders of that "tensor",
            or the senders that selected or changed that "element".
        framework: As for `shoestring.unpack`.
        max_decoded_bytes: As for `shoestring.unpack`.
        threads: As for `shoestring.unpack`.
    """

    def __init__(
        self,
        base: Arrays | None = None,
        *,
        divisor: Literal["all", "tensor", "element"] = "all",
        framework: Framework | None = None,
        max_decoded_bytes: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self._destination = Destination(base, framework)
        self._aggregator = _core.Aggregator(
            base_to_core(base), str(divisor), unpack_options(max_decoded_bytes, threads)
        )

    def add(self, data: Data, weight: float = 1.0) -> None:
        """Counts the whole packet, or raises and counts none of it.

        Raises:
            NonFinite: An extra, or a value that differs from the base, is NaN or infinite.
            Error: The weight is negative or not finite, a name is unknown or missing, or a dtype
                or shape is wrong; and as `shoestring.unpack`.
        """
        self._aggregator.add(to_bytes(data), real("weight", weight))

    def finish(self) -> Any:
        """Gives the base plus the weighted mean difference, or with no base the weighted mean.

        Integers are rounded to nearest, ties to even. More packets may be added afterwards.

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
