"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Container, Iterable, Mapping


class Detokenizer:
    """Gives each character once its last byte has come. Bytes that are not UTF-8 become U+FFFD."""

    __slots__ = ("_hidden", "_pending", "_token_bytes")

    def __init__(self, token_bytes: Mapping[int, bytes], hidden: Container[int] = ()) -> None:
        self._token_bytes = token_bytes
        self._hidden = hidden
        self._pending = b""

    @property
    def pending_bytes(self) -> int:
        """How much has come of a character that is not yet complete."""
        return len(self._pending)

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._pending + self._token_bytes[token]
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def push_all(self, tokens: Iterable[int]) -> str:
        """What `push` would give for each, joined."""
        data = self._pending
        for token in tokens:
            if token not in self._hidden:
                data += self._token_bytes[token]
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def peek(self, tokens: Iterable[int]) -> str:
        pending, text = self._pending, self.push_all(tokens)
        self._pending = pending
        return text

    def flush(self) -> str:
        """What is left of a character that was cut off."""
        data, self._pending = self._pending, b""
        return data.decode(errors="replace")
