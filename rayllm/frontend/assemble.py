"""The engine's outputs in, text out."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rayllm.errors import Reason, RequestError
from rayllm.frontend.content_tokens import ContentTokens
from rayllm.frontend.params import SamplingParams
from rayllm.protocol.request import Output, Request, TokenLogprobs, Usage
from rayllm.text.detokenizer import Detokenizer
from rayllm.text.parsers import Content, OutputParser, ParserEvent, Reasoning
from rayllm.text.parsers.events import join_events
from rayllm.text.stops import StopMatcher
from rayllm.text.tokenizer import Tokenizer


class ScoredToken(NamedTuple):
    """A token, with its logprob and its rank in the model's distribution."""

    token: int
    data: bytes  # the token's own bytes, which may be part of a character, up to any stop string
    logprob: float
    rank: int  # from 1
    top: tuple["ScoredToken", ...] = ()  # the most likely tokens at this position

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(slots=True)
class Delta:
    """What one choice has gained."""

    choice: int
    text: str
    tokens: list[int]  # those whose text has now been given out, and a stop token; none that a stop string cut off
    logprobs: list[ScoredToken]  # one for each token, if asked for
    events: list[ParserEvent]  # the text as content, reasoning and tool calls, if a parser reads it
    reason: Reason | None = None  # STOP or LENGTH, on the choice's last delta
    stop_reason: str | int | None = None  # the stop string or stop token that ended it, unless that was an end token
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # on its first delta: see Assembler.describe
    silent_stop: bool = False  # the last of `tokens` is a stop token that the text does not show
    mean_logprob: float = 0.0  # on its last delta: of all that the choice generated, if logprobs were asked for
    # The logprobs of the tokens that a parser found to be content, each with a place in the choice's content.
    content_logprobs: Sequence[tuple[int, ScoredToken]] = ()

    @staticmethod
    def join(deltas: Sequence["Delta"]) -> "Delta":
        """A choice's deltas as one."""
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            tokens=[token for delta in deltas for token in delta.tokens],
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
            events=join_events(event for delta in deltas for event in delta.events),
            prompt_logprobs=deltas[0].prompt_logprobs,
            content_logprobs=[entry for delta in deltas for entry in delta.content_logprobs],
        )


class _Held(NamedTuple):
    """A token whose text may be part of a stop string."""

    token: int
    scored: ScoredToken | None
    start: int  # of the characters that it has a byte in, counted in the choice's text
    end: int
    carried: int  # bytes of the first of them that came with earlier tokens
    text: str  # the characters that it completed


@dataclass(slots=True)
class _Running:
    detokenizer: Detokenizer
    stops: StopMatcher | None
    parser: OutputParser | None
    content: ContentTokens[ScoredToken] | None
    first_draw: bool
    length: int = 0
    reasoning_length: int = 0
    logprob: float = 0.0
    decoded_chars: int = 0
    sent_chars: int = 0
    held: deque[_Held] = field(default_factory=deque)


class Assembler:
    """Follows one request's choices. `new_parser` makes one for each, and needs to see its `markers`."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer,
        new_parser: Callable[[], OutputParser] | None = None,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if not hidden.isdisjoint(markers):
            hidden -= markers
        stops = params.stop_strings
        self._include_stop = params.include_stop_str_in_output
        self._min_tokens = request.sampling.min_tokens
        self._token_bytes: Mapping[int, bytes] = tokenizer.token_bytes
        self._end_ids = tokenizer.end_ids
        self._stop_ids = request.sampling.stop_token_ids
        self._running = {
            choice.index: _Running(
                Detokenizer(self._token_bytes, hidden),
                StopMatcher(stops, self._include_stop) if stops else None,
                new_parser() if new_parser else None,
                ContentTokens() if new_parser and request.sampling.logprobs is not None else None,
                first_draw=choice.draw == 0,
            )
            for choice in request.choices
        }
        self.usage = Usage(sum(len(choice.prompt) for choice in request.choices if choice.draw == 0))

    @property
    def done(self) -> bool:
        return not self._running

    def feed(self, outputs: Iterable[Output]) -> tuple[list[Delta], list[int]]:
        """One delta for each choice with an output, and the choices to drop, which a stop string has ended.

        The result does not depend on how outputs are grouped. Raises RequestError at an output that is a failure.
        """
        deltas: dict[int, Delta] = {}
        drop = []
        for output in outputs:
            state = self._running.get(output.choice)
            if state is None or (output.note is not None and output.reason is None):
                continue
            if output.reason not in (None, Reason.STOP, Reason.LENGTH):
                raise RequestError(output.message, output.reason or Reason.REQUEST_FAILED)
            delta = deltas.get(output.choice)
            if delta is None:
                delta = deltas[output.choice] = Delta(output.choice, "", [], [], [])
            if output.prompt_logprobs:
                delta.prompt_logprobs = output.prompt_logprobs
            if output.cached_tokens and state.first_draw:
                self.usage.cached_tokens += output.cached_tokens
            self._advance(state, output, delta)
            if delta.reason is not None:
                del self._running[output.choice]
                if output.reason is None:
                    drop.append(output.choice)
        for delta in deltas.values():
            if len(delta.events) > 1:
                delta.events = join_events(delta.events)
        return list(deltas.values()), drop

    def extend(self, choice: int, tokens: list[int]) -> Delta | None:
        """What `feed` would give for an output that has only these tokens. None, and no change, if they may end it."""
        state = self._running.get(choice)
        if state is None:
            return None
        if state.stops is None and (state.parser is None or state.parser.plain):
            text = state.detokenizer.push_all(tokens)
            state.length += len(tokens)
            state.decoded_chars = state.sent_chars = state.sent_chars + len(text)
            self.usage.completion_tokens += len(tokens)
            return Delta(choice, text, tokens, [], [Content(text)] if text and state.parser else [])
        if state.stops is not None and state.stops.may_end(state.detokenizer.peek(tokens)):
            return None
        return self.feed([Output("", choice, tuple(tokens))])[0][0]

    def describe(self, token: int, scores: TokenLogprobs) -> ScoredToken:
        """Add the tokens' bytes. For a prompt, `delta.prompt_logprobs[i]` goes with `prompt[i + 1]`."""
        data = self._token_bytes
        top = enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), start=1)
        others = tuple(ScoredToken(other, data[other], logprob, rank) for rank, (other, logprob) in top)
        return ScoredToken(token, data[token], scores.logprob, scores.rank, others)

    def _advance(self, state: _Running, output: Output, delta: Delta) -> None:
        stops = state.stops
        for place, token in enumerate(output.tokens):
            state.length += 1
            self.usage.completion_tokens += 1
            scored = self.describe(token, output.logprobs[place]) if output.logprobs else None
            state.logprob += scored.logprob if scored else 0.0
            ends = output.reason is Reason.STOP and place == len(output.tokens) - 1 and token in self._stop_ids
            carried = state.detokenizer.pending_bytes
            text = "" if ends and not self._include_stop else state.detokenizer.push(token)
            if ends:
                delta.stop_reason, delta.silent_stop = None if token in self._end_ids else token, not text
            start, state.decoded_chars = state.decoded_chars, state.decoded_chars + len(text)
            end = start if delta.silent_stop else state.decoded_chars + bool(state.detokenizer.pending_bytes)
            if stops is None:
                self._write(state, delta, text)
                _give(state, delta, token, scored, start, end)
                continue
            state.held.append(_Held(token, scored, start, end, carried, text))
            self._write(state, delta, stops.push(text) if state.length > self._min_tokens else text)
            _release(state, delta, cut=stops.found is not None)
            if stops.found is not None:
                delta.reason, delta.stop_reason = Reason.STOP, stops.found
                break
        if delta.reason is None and output.reason is not None:
            self._write(state, delta, (stops.flush() if stops else "") + state.detokenizer.flush())
            _release(state, delta, cut=False)
            delta.reason = output.reason
        if delta.reason is not None:
            delta.mean_logprob = state.logprob / max(state.length, 1)
            delta.events += (events := state.parser.finish() if state.parser else [])
            if state.content is not None:
                state.content.add_text("", events)
        if state.content is not None:
            delta.content_logprobs = [*delta.content_logprobs, *state.content.take()]

    def _write(self, state: _Running, delta: Delta, text: str) -> None:
        delta.text += text
        state.sent_chars += len(text)
        if state.parser is not None and text:
            delta.events += (events := state.parser.feed(text))
            if state.content is not None:
                state.content.add_text(text, events)
            if events and type(events[0]) is Reasoning:
                self.usage.reasoning_tokens += state.length - state.reasoning_length
                state.reasoning_length = state.length


def _release(state: _Running, delta: Delta, cut: bool) -> None:
    """Give out the tokens whose text has all been sent. A `cut` within the next gives that one too, shortened."""
    held, sent = state.held, state.sent_chars
    while held and held[0].end <= sent:
        _give(state, delta, *held.popleft()[:4])
    if cut and held and (last := held[0]).start < sent:
        size = max(len(last.text[: sent - last.start].encode()) - last.carried, 0)
        scored = last.scored and last.scored._replace(data=last.scored.data[:size])
        _give(state, delta, last.token, scored, last.start, sent)


def _give(state: _Running, delta: Delta, token: int, scored: ScoredToken | None, start: int, end: int) -> None:
    delta.tokens.append(token)
    if scored is not None:
        delta.logprobs.append(scored)
        if state.content is not None:
            state.content.add_token(start, end, scored)
