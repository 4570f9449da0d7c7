"""The one pipeline behind every dialect: prepare a job, have it admitted, and read its text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rayllm.config import ModelConfig
from rayllm.errors import Reason, RequestError
from rayllm.frontend.assemble import Assembler, Delta
from rayllm.frontend.backend import Backend, Relay, TokenStream
from rayllm.frontend.params import SamplingParams
from rayllm.frontend.prepare import Prompt, prepare
from rayllm.frontend.structured import output_grammar
from rayllm.frontend.truncate import truncated
from rayllm.protocol.request import Adapter, Grammar, Limits, Output, Request
from rayllm.text.chat import Chat, tool_names
from rayllm.text.images import ChatImages
from rayllm.text.tokenizer import Tokenizer

MAX_PRIORITY = 1000  # either way; so that ageing bounds every wait


@dataclass(frozen=True, slots=True)
class ServedModel:
    config: ModelConfig
    tokenizer: Tokenizer
    backend: Backend
    adapter: Adapter | None = None  # that the request named

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else self.config.name


def as_submitted(
    request: Request, tenant: str, priority: int, timeout_s: float | None, weight: float | None
) -> Request:
    priority = max(-MAX_PRIORITY, min(priority, MAX_PRIORITY))
    return replace(request, tenant=tenant, priority=priority, timeout_s=timeout_s, weight=weight or request.weight)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """What the model may do with a chat's tools."""

    required: bool = False
    only: Sequence[str] | None = None  # the names that it may call, if not all
    parallel: bool = True
    # By name: the form to which a tool's calls are held, where that says more than the model is shown.
    enforced: Mapping[str, Mapping[str, object]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Job:
    """What a client asked for, in no dialect's terms. A chat is always its job's only prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    cache_salt: str = ""
    add_special_tokens: bool = True
    fit_max_tokens: bool = False
    truncate_chat: bool = False  # leave out old turns of a chat that does not fit the context
    field_names: Mapping[str, str] = field(default_factory=dict)  # ours -> the client's, for errors

    def with_images(self, images: ChatImages) -> "Job":
        return (
            replace(self, prompts=[replace(chat, images=images)])
            if images and isinstance(chat := self.prompts[0], Chat)
            else self
        )


class Generation:
    """One request on its way through a model."""

    def __init__(self, job: Job, model: ServedModel, make_request: Callable[[Grammar | None], Request]) -> None:
        self.job = job
        self.model = model
        self._stream: TokenStream | None = None
        self._grammar_field = "structured_outputs"
        tokenizer = model.tokenizer
        chat = job.prompts[0] if job.prompts and isinstance(job.prompts[0], Chat) else None
        try:
            tools, grammar = self._callable_tools(chat) if chat else ((), None)
            self.request = make_request(grammar)
        except RequestError as error:
            raise self._in_clients_terms(error, error.param) from None
        if chat is None:
            self.assembler = Assembler(self.request, job.params, tokenizer)
        else:
            chat_format = tokenizer.chat_format(chat)
            self.new_call_id = chat_format.new_call_id
            ending = tokenizer.ending(self.request.choices[0].prompt)
            new_parser = partial(chat_format.parser, ending, tools, job.tool_choice.parallel)
            self.assembler = Assembler(self.request, job.params, tokenizer, new_parser, chat_format.kept_tokens)

    @staticmethod
    def prepare(request_id: str, job: Job, model: ServedModel, limits: Limits) -> "Generation":
        """Tokenizes, so it can block for long."""

        def make_request(grammar: Grammar | None) -> Request:
            prompts = job.prompts
            if job.truncate_chat and isinstance(chat := prompts[0], Chat):
                prompts = [truncated(chat, job.params, model.tokenizer, limits.max_model_len)]
            request = prepare(
                request_id,
                prompts,
                job.params,
                model.tokenizer,
                limits,
                grammar=grammar,
                cache_salt=job.cache_salt,
                add_special_tokens=job.add_special_tokens,
                fit_max_tokens=job.fit_max_tokens,
            )
            return replace(request, adapter=model.adapter) if model.adapter else request

        return Generation(job, model, make_request)

    async def open(
        self, tenant: str = "", priority: int = 0, timeout_s: float | None = None, weight: float | None = None
    ) -> None:
        """Return once an engine has admitted the request. From then on the caller must `close` it."""
        self.request = as_submitted(self.request, tenant, priority, timeout_s, weight)
        try:
            self._stream = await self.model.backend.open(self.request)
        except RequestError as error:
            if error.reason is Reason.INVALID_REQUEST and error.param is None and self.request.grammar is not None:
                raise self._in_clients_terms(error, "structured_outputs") from None
            raise

    async def read(self, observe: Callable[[list[Output]], None]) -> list[Delta]:
        """Wait for deltas, and return all. Call this until `assembler.done`. `observe` sees the notes too."""
        assert self._stream is not None
        while True:
            outputs = await self._stream.read()
            deltas, ended = self.assembler.feed(outputs)
            observe(outputs)  # once the usage says how many of their tokens came before any stop string
            for choice in ended:
                self._stream.drop(choice)
            if deltas:
                return deltas

    def relay(self, relay: Relay) -> None:
        """See `TokenStream.relay`. It must give the tokens that it takes to `assembler.extend`."""
        assert self._stream is not None
        self._stream.relay(relay)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _callable_tools(self, chat: Chat) -> tuple[Sequence[Mapping[str, object]], Grammar | None]:
        """The tools whose calls to look for in the reply, and the grammar that they call for, if any."""
        choice = self.job.tool_choice
        tools = dict(zip(tool_names(chat.tools), chat.tools, strict=True))
        if choice.only is not None:
            if missing := [name for name in choice.only if name not in tools]:
                problem = f"`tool_choice` names {missing[0][:80]!r}, which is not among the `tools`."
                raise RequestError(problem, param="tool_choice")
            tools = {name: tools[name] for name in choice.only}
        allowed = [choice.enforced.get(name, tool) for name, tool in tools.items()]
        chat_format = self.model.tokenizer.chat_format(chat)
        if choice.required:
            self._grammar_field = "tools"
            return allowed, chat_format.tool_grammar(allowed, choice.parallel)
        answer = output_grammar(self.job.params.structured_outputs)
        if answer is None:
            self._grammar_field = "tools"
            return allowed, chat_format.strict_grammar(allowed, choice.parallel)
        if allowed:
            return allowed, chat_format.tool_grammar(allowed, choice.parallel, otherwise=answer)
        return allowed, answer

    def _in_clients_terms(self, error: RequestError, param: str | None) -> RequestError:
        name = self._grammar_field if param == "structured_outputs" else param or ""
        name = self.job.field_names.get(name, name)
        return RequestError(error.message.replace(f"`{param}`", f"`{name}`"), error.reason, name or None, error.code)
