"""Reading text that has not all arrived.

A `Step` is a generator that yields while it waits for input. It decides nothing until the text does, so a parser
made of steps gives the same result however its input is split. Text is read again only for each of a few
alternatives, so it takes linear time.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]

SPACE = re.compile(r"[ \t\r\n]+")
_STRING_BODY = re.compile(r'[^"\\]+')
_SCALAR = re.compile(r"[\w.+-]+")
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]+')


@cache
def run_without(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]+" if characters else "(?s:.+)")


class Reader:
    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._text = ""
        self._at = 0
        self._held: list[str] = []  # read, but not yet claimed by `release`
        self.ended = False

    def append(self, text: str) -> None:
        self._text = self._text[self._at :] + text  # what is left unread is shorter than a marker
        self._at = 0

    def end(self) -> None:
        self.ended, self._on_wait = True, lambda: None  # it never waits again, and the callback refers back to it

    def release(self) -> str:
        """All that was read since the last release."""
        text = "".join(self._held)
        self._held.clear()
        return text

    @property
    def mark(self) -> int:
        """For `rewind`, until the next release."""
        return len(self._held)

    def rewind(self, mark: int = 0) -> int:
        """Puts back what was read since `mark`, and gives its length."""
        text = "".join(self._held[mark:])
        del self._held[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        return len(text)

    def take(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._held.append(text)
        return text

    def take_run(self, run: re.Pattern[str]) -> str:
        """Reads as much of a run of characters as has arrived."""
        match = run.match(self._text, self._at)
        return self.take(match.end() - self._at) if match else ""

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield from self._wait()
        return self._text[self._at : self._at + 1]

    def lookahead(self, word: str) -> Step[str]:
        """The text that comes next: enough of it to tell whether it is `word`."""
        while True:
            ahead = self._text[self._at : self._at + len(word)]
            if ahead == word or self.ended or not word.startswith(ahead):
                return ahead
            yield from self._wait()

    def sees(self, word: str) -> Step[bool]:
        return (yield from self.lookahead(word)) == word

    def accept(self, word: str) -> Step[bool]:
        """Reads `word` if it comes next."""
        return (yield from self.sees(word)) and bool(self.take(len(word)))

    def run(self, run: re.Pattern[str]) -> Step[str]:
        """Reads a whole run of characters."""
        pieces = []
        while (yield from self.peek()) and (piece := self.take_run(run)):
            pieces.append(piece)
        return "".join(pieces)

    def punctuation(self, word: str) -> Step[bool]:
        """Reads whitespace, then `word` if it comes next."""
        yield from self.run(SPACE)
        return (yield from self.accept(word))

    def sees_any(self, words: Iterable[str]) -> Step[str]:
        """The first of the words that comes next, or "" if none does."""
        for word in words:
            if (yield from self.sees(word)):
                return word
        return ""

    def until(self, markers: tuple[str, ...], write: Callable[[str], None]) -> Step[str]:
        """Passes text on up to one of the markers, and gives that one, still unread. "" if the text ends first."""
        no_marker = run_without("".join(marker[0] for marker in markers))
        while (yield from self.peek()):
            if not self.take_run(no_marker):
                if marker := (yield from self.sees_any(markers)):
                    return marker
                self.take()
            write(self.release())
        return ""

    def json_value(self, closer: str) -> Step[str | None]:
        """Reads the extent of a JSON value without checking its inside. None if it is absent or left open.

        Outside a string, `closer` ends a value whose brackets the model forgot to close.
        """
        start = len(self._held)
        first = yield from self.peek()
        if first == '"':
            complete = yield from self._string()
        elif first in ("{", "["):
            complete = yield from self._brackets(closer)
        else:
            complete = bool((yield from self.run(_SCALAR)))
        return "".join(self._held[start:]) if complete else None

    def _string(self) -> Step[bool]:
        self.take()
        while char := (yield from self.peek()):
            if self.take_run(_STRING_BODY):
                continue
            self.take()
            if char == '"':
                return True
            yield from self.peek()
            self.take()  # the escaped character
        return False

    def _brackets(self, closer: str) -> Step[bool]:
        depth = 0
        while char := (yield from self.peek()):
            if char == '"':
                yield from self._string()
            elif char == "<" and (yield from self.sees(closer)):
                return False
            elif not self.take_run(_BETWEEN_BRACKETS):
                self.take()
                depth += (char in "{[") - (char in "}]")
                if depth == 0:
                    return True
        return False

    def _wait(self) -> Step[None]:
        self._on_wait()
        yield
