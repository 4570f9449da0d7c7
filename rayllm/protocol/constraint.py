"""What the engine needs from a compiled grammar."""

from collections.abc import Sequence
from typing import Protocol


class Matcher(Protocol):
    """One sequence's place in a grammar. Each method raises RequestError if the grammar cannot go on."""

    def mask(self) -> bytes:
        """The tokens that may come next, as one row of `Masks.bits`. Only stop tokens once the text is complete."""

    def advance(self, token: int) -> None: ...

    def masks_after(self, drafts: Sequence[int], mask: bytes) -> list[bytes]:
        """The mask after each draft, as far as the grammar allows them. `mask` is the present one.

        The matcher stays where it is, unless this raises: then it is of no further use.
        """


class Constraint(Protocol):
    def start(self) -> Matcher:
        """A matcher at the grammar's beginning. Cheap enough for the engine loop."""
