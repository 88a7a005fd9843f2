"""The payload that travels in place of a model, and the fixed texts that both sides know."""

from typing import NamedTuple

KEY = "shoestring"  # names the array of packets, the header, and a node's state

# The serialization types of the packets' array. A side that lacks shoestring cannot read the array,
# and Flower's error then quotes its type. So each type says what to do.
DOWNLINK_TYPE = (
    "packets: put shoestring.flower.compression_mod() first in the ClientApp's mods, "
    "or use shoestring.flower.CompressedClient"
)
UPLINK_TYPE = "packets: shoestring.flower.Compressed must be the outermost strategy"

# A node asks for a full copy by failing with this text, as nothing else of an error reaches the
# server by every route. The second form names the node, which Flower's workflows do not.
REPLICA_LOST = "shoestring: this node does not hold the model that the patch is for"
REPLICA_LOST_BY = REPLICA_LOST + " (node {})"
BASE_MISSING = ", which is the base: give the node the same `base` as the server"  # follows either

NEEDS_SUMMABLE = "packets cannot be summed under secure aggregation: give Compressed summable=True"
NEEDS_SECAGG = (
    "summable=True needs secure aggregation: run a legacy strategy under Flower's "
    "SecAggPlusWorkflow, with mods=[secaggplus_mod, compression_mod()] in that order"
)

# The extras of a packet that follows a difference from the base, with the tensors that it lacks.
ADDS_TO_BASE = {"adds_to": "base"}

# In these roles a reply holds an update, and not new values for the tensor that was sent.
UPDATE_ROLES = ("gradient", "control_variate")

# These two travel in place of a header.
RUN_IS_OVER = "the run is over"  # from the server, so that nodes remove their files
HAS_FILES = "this node keeps files"  # from a node, beside its evaluation

# The names under which a node stores its replicas: of the common model or of its own, and for
# training or for evaluation alone. A stream's id starts with one of them.
REPLICA_NAMES = ("replica", "own-replica", "evaluated-replica", "own-evaluated-replica")


class Payload(NamedTuple):
    """A header in JSON, and the packets that it describes, end to end.

    The header travels apart, so that nodes which need the same packets are sent the same array.
    """

    header: str
    packets: bytes

    @property
    def nbytes(self) -> int:
        """The size of the header and the packets together."""
        return len(self.header) + len(self.packets)
