"""Moving KV blocks from one replica's prefix cache to another's.

The driver that wants them sends Pull to the driver that has them, which answers with an Offer. The receiver then gives
its workers a KVRead. Each sends Read to the same rank of the source, gets the blocks, and reports KVReadDone. Next
asks for another Offer, and getting one proves that the last one's blocks stayed as they were while they were read.
"""

from dataclasses import dataclass

from rayllm.protocol.channel import Address
from rayllm.protocol.request import Request

SILENT_S = 10.0  # after which either side gives the other up
OFFER_S = 60.0  # the longest that reading one offer's blocks may take


@dataclass(frozen=True, slots=True)
class Pull:
    request: Request  # with one choice
    held_blocks: int  # leading ones, which the receiver has
    compute: bool  # the source must first compute them
    kv_format: str


@dataclass(frozen=True, slots=True)
class Offer:
    keys: tuple[bytes, ...] = ()  # none while the source is still computing the next
    blocks: tuple[int, ...] = ()
    workers: tuple[Address, ...] = ()  # by rank
    last: bool = False  # which has no keys


@dataclass(frozen=True, slots=True)
class Next:
    pass


@dataclass(frozen=True, slots=True)
class KVRead:
    """It comes between steps. The earlier ones may still read the blocks that it writes, and so go first."""

    epoch: int
    number: int
    workers: tuple[Address, ...]
    theirs: tuple[int, ...]
    ours: tuple[int, ...]
    collective: bool
    swap_out: tuple[tuple[int, int], ...] = ()  # of what `ours` held, as in a step
    swap_in: tuple[tuple[int, int], ...] = ()  # any that were due in the next step


@dataclass(frozen=True, slots=True)
class KVReadDone:
    """Every rank sends it, and writes no more of those blocks."""

    epoch: int
    number: int
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Read:
    blocks: tuple[int, ...]
    collective: bool
    gpu: str  # its UUID, or empty for a CPU


@dataclass(frozen=True, slots=True)
class Sending:
    """Answers the first Read of a connection. Without a port, the blocks follow on the connection itself."""

    store_port: int = 0
