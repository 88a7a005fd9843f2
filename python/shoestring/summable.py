"""Updates as whole numbers that can be added up, as secure aggregation needs."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._arguments import Data, Roles, count, real, role_names, to_bytes
from shoestring._arrays import Arrays, Destination, stand_ins, to_core
from shoestring._errors import Error

__all__ = ["DecodedSum", "SumPlanner", "Summand", "make_summand"]


class Summand(NamedTuple):
    """One sender's update, ready to be masked and added to the others'.

    Attributes:
        words: A vector of uint32, none above the plan's `max_word`.
        unsent: What the words lack of the update. Add it to the next one. Also add half of it to
            the weights that you train from, or else halve it, since it would otherwise pile up and
            make the model swing. It is zero for integers and running statistics.

    Examples:
        >>> import numpy as np
        >>> from shoestring.summable import SumPlanner, make_summand
        >>> update = {"w": np.ones((100, 100), np.float32)}
        >>> summand = make_summand(SumPlanner(update, max_words=500).plan(10), update)
        >>> len(summand.words) <= 500, summand.unsent["w"].shape
        (True, (100, 100))
    """

    words: npt.NDArray[np.uint32]
    unsent: Any


class DecodedSum(NamedTuple):
    """What a sum of words holds.

    Attributes:
        mean: The weighted mean of what the senders' words carry of their updates, as float32.
        senders: Their number.
        clipped: The share of their values that were cut off at the plan's range. The next plan
            widens the range, and `Summand.unsent` has what was cut off. A private plan has 0.

    Examples:
        >>> import numpy as np
        >>> from shoestring.summable import SumPlanner, make_summand
        >>> update = {"w": np.array([0.5, -0.25], np.float32)}
        >>> planner = SumPlanner(update)
        >>> decoded = planner.finish(make_summand(planner.plan(3), update).words)
        >>> decoded.mean["w"].round(3).tolist(), decoded.senders, decoded.clipped
        ([0.5, -0.25], 1, 0.0)
    """

    mean: Any
    senders: int
    clipped: float


class SumPlanner:
    """The server's side. It makes each round's plan, and decodes the sum of the senders' words.

    A plan says along which directions the senders project each matrix, and how finely they round.
    Each sum gives the directions and the sizes for the next plan.

    Args:
        model: Only its names, dtypes and shapes are read.
        max_words: The most words that one sender may send. By default there is no limit.
        roles: As for `pack`. Running statistics are sent whole and finely, as integers are.
        is_private: Set it for differential privacy. Plans then depend only on the weights and on
            what you give to `observe`. No sender's words decode to more than its update's norm.

    Examples:
        >>> import numpy as np
        >>> from shoestring.summable import SumPlanner, make_summand
        >>> updates = [{"w": np.full((100, 100), value, np.float32)} for value in (0.01, 0.03)]
        >>> planner = SumPlanner(updates[0], max_words=500, is_private=True)
        >>> for _ in range(2):
        ...     plan = planner.plan(senders=2)
        ...     total = sum(make_summand(plan, update).words for update in updates)
        ...     mean = planner.finish(total).mean
        ...     planner.observe(mean)  # with your noise added
        >>> round(float(mean["w"].mean()), 2)
        0.02
    """

    def __init__(
        self,
        model: Arrays,
        *,
        max_words: int | None = None,
        roles: Roles | None = None,
        is_private: bool = False,
    ) -> None:
        limit = None if max_words is None else count("max_words", max_words)
        tensors = to_core(model, "model", dense=True)
        self._planner = _core.SumPlanner(tensors, limit, role_names(roles), bool(is_private))
        self._destination = Destination(stand_ins(model), None)

    def plan(self, senders: int, max_word: int = 2**22) -> bytes:
        """Starts a round, in place of any that is open.

        Args:
            senders: The most senders whose words will be added up. Any of them may drop out.
            max_word: The largest word that a sender may send, from 255 to 2³² - 1. Your sums must
                have room for `senders * max_word`.

        Returns:
            The plan, for every sender.

        Raises:
            BudgetTooSmall: `max_words` has no room for the vectors and one direction of each
                matrix. Its `minimum` is in words, and for this round.
        """
        if count("max_word", max_word) >= 2**32:
            raise Error(f"max_word must be below 2**32, not {max_word}")
        return self._planner.plan(count("senders", senders), int(max_word))

    def finish(self, total: npt.ArrayLike) -> DecodedSum:
        """Decodes the sum of the senders' words, and ends the round.

        Args:
            total: The sum, as a vector of integers.

        Returns:
            The mean update.

        Raises:
            CorruptPacket: It is not a sum of words for the latest plan. The round stays open.
            Error: No round is open, or the total weight is zero.
        """
        words = np.asarray(total)
        if words.ndim != 1 or words.dtype.kind not in "iu":
            raise Error(f"total must be a vector of integers, not {words.dtype} {words.shape}")
        mean, senders, clipped = self._planner.finish(words.astype(np.uint64))
        return DecodedSum(self._destination(mean), senders, clipped)

    def observe(self, change: Arrays) -> None:
        """Takes the next plan's directions from a change that the model has made.

        A private planner needs it, and takes its sizes from it too. Call it as well if the server
        adds momentum, which would otherwise make the model swing.

        Args:
            change: How the model has moved since the last `finish`, noise included, as float32.
        """
        self._planner.observe(to_core(change, "change", dense=True))


def make_summand(plan: Data, update: Arrays, weight: float = 1.0) -> Summand:
    """Turns one sender's update into words. They are linear in it, but for their rounding.

    Args:
        plan: The round's plan, which need not be trusted.
        update: The trained model less the one that was received, plus the last `unsent`, as
            float32. It has the names and shapes of the planner's model, in that order.
        weight: Its weight in the mean, from 0 to 4096. Weights near 1 give the first round the
            most precision, so divide a number of examples by a usual one.

    Returns:
        The words, and what they lack.

    Raises:
        CorruptPacket: The plan is damaged.
        NonFinite: The update holds a NaN or an infinity.
        Error: The update does not fit the plan, or the weight is out of range.

    Examples:
        >>> import numpy as np
        >>> from shoestring.summable import SumPlanner, make_summand
        >>> planner = SumPlanner([np.zeros(1, np.float32)])
        >>> plan = planner.plan(senders=2)
        >>> one = make_summand(plan, [np.array([1], np.float32)], weight=1)
        >>> other = make_summand(plan, [np.array([0], np.float32)], weight=3)
        >>> planner.finish(one.words + other.words).mean[0].round(3)
        array([0.25], dtype=float32)
    """
    tensors = to_core(update, "update", dense=True)
    words, unsent = _core.make_summand(to_bytes(plan), tensors, real("weight", weight))
    return Summand(np.frombuffer(words, np.uint32).copy(), Destination(update, None)(unsent))
