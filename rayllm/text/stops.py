"""Finding stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back whatever may be the beginning of a stop string, so that no part of one is ever given out.

    The match that ends first wins, and of those the longest. So the result does not depend on how the text was cut.
    """

    __slots__ = ("_held", "_include", "_initials", "_stops", "found")

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that is now safe to give out. Once `found` is set, the text has ended."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        text = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self._held, self.found = "", text[start:end]
            return text[: end if self._include else start]
        for start, letter in enumerate(text):
            if letter in self._initials:
                self._held = text[start:]
                if any(stop.startswith(self._held) for stop in self._stops):
                    return text[:start]
        self._held = ""
        return text

    def may_end(self, text: str) -> bool:
        """False if pushing this text cannot set `found`."""
        return any(map((self._held + text).__contains__, self._stops))

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
