"""Turning one choice's text, delta by delta, into content, reasoning and tool calls."""

import re

from rayllm.text.parsers import harmony
from rayllm.text.parsers.calls import CallReader, Schemas
from rayllm.text.parsers.event_writer import EventWriter
from rayllm.text.parsers.events import Content, ParserEvent
from rayllm.text.parsers.reader import SPACE, Reader, Step, run_without
from rayllm.text.parsers.syntax import ReasoningSyntax, ToolSyntax
from rayllm.text.parsers.table import HARMONY

_NEWLINES = re.compile(r"\n+")


class OutputParser:
    """Made by `ChatFormat.parser`.

    A call is announced once it has named a known tool and its arguments have begun. Until then its text is held,
    and comes back as content if it turns out to be no call. Only markers and the whitespace around them are dropped.
    """

    def __init__(
        self, syntax: ToolSyntax, reasoning: ReasoningSyntax, tools: Schemas, parallel: bool, thinking: bool
    ) -> None:
        self._syntax = syntax
        self._reasoning = reasoning
        self._syntaxes = (syntax, *syntax.also) if tools else ()
        self._reader = Reader(on_wait=lambda: self._calls.flush())
        self._writer = EventWriter(parallel)
        self._calls = CallReader(self._reader, self._writer, tools)
        self.plain = False  # all that is still to come is content
        if syntax is HARMONY:
            self._steps = harmony.read(self._reader, self._writer, tools)
        else:
            self._steps = self._reply(thinking)

    @property
    def calls(self) -> int:
        """How many have been announced."""
        return self._writer.calls

    def feed(self, text: str) -> list[ParserEvent]:
        if self.plain:
            return [Content(text)] if text else []
        self._reader.append(text)
        next(self._steps, None)
        return self._writer.drain()

    def finish(self) -> list[ParserEvent]:
        """The events that were held back. Call it once, when the text has ended for any reason."""
        self._reader.end()
        return self.feed("")

    def _reply(self, thinking: bool) -> Step[None]:
        reader, writer = self._reader, self._writer
        if (yield from reader.punctuation(self._reasoning.open)) or thinking:
            yield from self._thought()
        opener, closer = self._reasoning.answer
        if opener and (yield from reader.punctuation(opener)):
            yield from reader.run(_NEWLINES)
            reader.release()
        else:
            closer = "" if opener else closer
            yield from self._calls.read([syntax for syntax in self._syntaxes if syntax.bare])
        markers = {closer, *self._syntax.ignored, *(syntax.marker for syntax in self._syntaxes)} - {""}
        if markers or self._syntaxes:
            yield from self._answer(tuple(sorted(markers, key=len, reverse=True)), closer)
        else:
            reader.take_run(run_without(""))
            writer.content(reader.release())
            self.plain = True
        writer.keep_space()

    def _thought(self) -> Step[None]:
        reader, close = self._reader, self._reasoning.close
        yield from reader.run(SPACE)
        reader.release()
        ends = (close, *(syntax.marker for syntax in self._syntaxes if syntax.ends_reasoning))
        if (yield from reader.until(ends, self._writer.reasoning)) == close:
            reader.take(len(close))
            yield from reader.run(_NEWLINES if close.endswith((">", "]")) else SPACE)
            reader.release()
        self._writer.drop_space()

    def _answer(self, markers: tuple[str, ...], closer: str) -> Step[None]:
        reader, writer = self._reader, self._writer
        writer.content(reader.release())
        while marker := (yield from reader.until(markers, writer.content)):
            reader.take(len(marker))
            if marker == closer:
                reader.release()
                writer.drop_space()
            elif marker in self._syntax.ignored:
                reader.release()
                yield from self._calls.read([syntax for syntax in self._syntaxes if syntax.bare])
            else:
                yield from self._calls.read([syntax for syntax in self._syntaxes if syntax.marker == marker])
            writer.content(reader.release())
