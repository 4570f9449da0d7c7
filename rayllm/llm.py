"""Offline generation: the same engine as the server's, in this process, without Ray."""

import itertools
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Self, cast

from tqdm.auto import tqdm

from rayllm.checkpoint import pinned, tokenizer_folder
from rayllm.config import ModelConfig
from rayllm.engine.executor import Executor, ProcessExecutor, ThreadExecutor
from rayllm.engine.local import LocalEngine
from rayllm.errors import ConfigError, EngineError, RequestError
from rayllm.frontend.assemble import Assembler
from rayllm.frontend.generate import MAX_PRIORITY
from rayllm.frontend.images import ImageParts
from rayllm.frontend.inputs import LoRARequest, PromptInput, as_list, read_prompt
from rayllm.frontend.params import SamplingParams
from rayllm.frontend.pooling import Pooled, PoolingJob
from rayllm.frontend.prepare import in_entry, prepare
from rayllm.frontend.results import PoolingOutput, PoolingRequestOutput, RequestOutput, collect, empty_result
from rayllm.frontend.sampling import whole_number
from rayllm.grammar.compiler import GrammarCompiler
from rayllm.kernels.cpu import environment
from rayllm.models.families.registry import read_architecture
from rayllm.models.lora.plan import checked_adapter
from rayllm.protocol.request import Adapter, Output, Request
from rayllm.text.chat import Chat
from rayllm.text.tokenizer import Tokenizer
from rayllm.vllm_flags.translation import translate
from rayllm.worker.loop import preload, run_worker

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Messages = Sequence[Mapping[str, Any]]

_POOLED_AT_ONCE = 256
_MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


def _executor(config: ModelConfig) -> Executor:
    """A GPU's worker gets a process of its own, because nothing less recovers from a hang or a fault of the device."""
    from rayllm.kernels.select import wants_gpu  # imports torch, which `environment.configure` must precede

    if config.world_size > 1 or wants_gpu(config):
        return ProcessExecutor("rayllm.worker", config.world_size)
    preload(config)  # imports are not safe to race with the caller's own
    return ThreadExecutor(run_worker)


def _refuse(arguments: Mapping[str, object]) -> None:
    """Scripts pass vLLM's other arguments, such as `mm_processor_kwargs`, even when they are None."""
    for name, value in arguments.items():
        if value is not None and value != {}:
            raise RequestError(f"`{name}={value!r:.80}` is not supported. Remove it.", param=name)


class LLM:
    """A model, loaded with a model's settings or with vLLM's arguments. Close it to free its memory."""

    def __init__(self, model: str | PathLike[str], **settings: object) -> None:
        translation = translate({"model": fspath(model), **settings})
        if translation.environment:
            raise ConfigError(
                f"`LLM` takes {', '.join(translation.environment)} only from the environment. Set it there."
            )
        for note in translation.notes:
            logging.getLogger(__name__).warning("%s", note)
        config = pinned(ModelConfig.parse(translation.settings))
        if config.nnodes > 1 or config.prefill_config:
            setting = "prefill_config" if config.prefill_config else "nnodes"
            raise ConfigError(f"`LLM` runs on one machine. To use `{setting}`, serve the model on a Ray cluster.")
        self._config, self._architecture = config, read_architecture(config)  # before any worker starts
        environment.configure()
        self._tokenizer = Tokenizer(config)
        self._engine = LocalEngine(config, _executor(config))
        self._finalizer = weakref.finalize(self, self._engine.close)
        try:
            with tqdm(bar_format="{desc}", leave=False, disable=None) as line:
                self._limits = self._engine.load(line.set_description_str)
        except BaseException:
            self._finalizer()
            raise
        self._grammars = GrammarCompiler(tokenizer_folder(config), self._limits.vocab_size)
        self._ids = map(str, itertools.count())
        self._lock = threading.Lock()
        self._users_tokenizer: Any = None

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, each a text, token ids, or a dict of either.

        Give one SamplingParams for all, or one for each. A bad prompt or setting raises RequestError before anything
        runs.
        """
        _refuse(unsupported)
        return self._run("prompts", as_list(prompts), sampling_params, use_tqdm, lora_request, priority)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        lora_request: Adapters = None,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, each a list of `{"role", "content"}` messages.

        The model is shown the `tools`. As in vLLM, its calls come back as the text that it wrote.
        """
        _refuse(unsupported)
        if chat_template_content_format not in ("auto", "string"):
            _refuse({"chat_template_content_format": chat_template_content_format})
        single = len(messages) > 0 and isinstance(messages[0], Mapping)
        conversations = cast(Sequence[Messages], [messages] if single else messages)
        template = self._tokenizer.read_template(chat_template) if chat_template else None
        options = tools or (), add_generation_prompt, continue_final_message, chat_template_kwargs or {}, template
        chats = [self._with_images(Chat(each, *options)) for each in conversations]
        return self._run("messages", chats, sampling_params, use_tqdm, lora_request)

    def embed(
        self, prompts: str | Sequence[str | Sequence[int]], *, truncate_prompt_tokens: int | None = None
    ) -> list[PoolingRequestOutput]:
        """Each result has an `outputs.embedding`."""
        job = PoolingJob(
            [prompts] if isinstance(prompts, str) else prompts, None, "prompts", None, None, truncate_prompt_tokens
        )
        vectors = (each for pooled in self._pool(job) for each in pooled.embeddings().tolist())
        return [PoolingRequestOutput(PoolingOutput(embedding=each)) for each in vectors]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput]:
        """One query for all the documents, or one for each. Each result has an `outputs.score`."""
        documents = [documents] if isinstance(documents, str) else documents
        queries = [queries] * len(documents) if isinstance(queries, str) else queries
        if len(queries) != len(documents):
            raise RequestError(f"There are {len(documents)} documents, but {len(queries)} queries.")
        job = PoolingJob(documents, queries, "documents", truncate_prompt_tokens=truncate_prompt_tokens)
        scores = (each for pooled in self._pool(job) for each in pooled.scores().tolist())
        return [PoolingRequestOutput(PoolingOutput(score=each)) for each in scores]

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model. Changing it does not change how this LLM reads prompts."""
        if self._users_tokenizer is None:
            self._users_tokenizer = self._tokenizer.transformers_copy()
        return self._users_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that the model's generation config gives, to read or change."""
        defaults = self._tokenizer.generation_config
        named: dict[str, Any] = {name: defaults.get(name) for name in _MODEL_DEFAULTS}
        return SamplingParams(**named, max_tokens=defaults.get("max_new_tokens"))

    def close(self) -> None:
        self._finalizer()
        self._grammars.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        name: str,
        prompts: Sequence[PromptInput | Chat],
        params: Params,
        use_tqdm: bool,
        lora_request: Adapters,
        priorities: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """`name` is that of the caller's argument for the prompts."""
        self._check_open()
        loras = lora_request if isinstance(lora_request, Sequence) else [lora_request] * len(prompts)
        adapters = {lora: self._adapter(lora) for lora in set(loras) if lora}
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        priorities = [0] * len(prompts) if priorities is None else priorities
        for values, noun in ((each, "SamplingParams"), (priorities, "priorities"), (loras, "LoRARequests")):
            if len(values) != len(prompts):
                raise RequestError(f"There are {len(prompts)} prompts, but {len(values)} {noun}.")
        submissions, results, running = [], [], {}
        for index, (prompt, settings, priority) in enumerate(zip(prompts, each, priorities, strict=True)):
            try:
                request, text = self._prepare(prompt, settings, priority)
                request = replace(request, adapter=adapters[lora]) if (lora := loras[index]) else request
                grammar, stops = request.grammar, request.sampling.stop_token_ids
                submissions.append((request, self._grammars.compile(grammar, stops) if grammar else None))
            except RequestError as error:
                raise (in_entry(error, name, index) if len(prompts) > 1 else error) from None
            results.append(empty_result(request, text))
            running[request.id] = Assembler(request, settings, self._tokenizer), results[-1]
        with self._lock, tqdm(total=len(results), desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
            try:
                for request, constraint in submissions:
                    self._engine.submit(request, constraint)
                self._follow(running, bar)
            finally:  # on Ctrl-C, for one
                for request_id in running:
                    self._engine.abort(request_id)
        return results

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise EngineError("This LLM has been closed. Make a new one.")

    def _adapter(self, lora: LoRARequest) -> Adapter:
        if not (self._config.enable_lora and isinstance(lora, LoRARequest)):
            raise RequestError(
                "`lora_request` must be a LoRARequest, for an LLM with `enable_lora`.", param="lora_request"
            )
        try:
            return checked_adapter(self._config, self._architecture, lora.lora_name, fspath(lora.lora_path))
        except ConfigError as error:
            raise RequestError(str(error), param="lora_request") from None

    def _with_images(self, chat: Chat) -> Chat:
        if (reader := self._tokenizer.images) is None:
            return chat
        messages = (parts := ImageParts(self._config)).referenced(chat.messages, "messages")
        images = {reference: reader.read(each.inline_data(), each.param) for reference, each in parts.sources.items()}
        return replace(chat, messages=messages, images=images)

    def _pool(self, job: PoolingJob) -> Iterator[Pooled]:
        self._check_open()
        for start in range(0, len(job.inputs), _POOLED_AT_ONCE):
            part = slice(start, start + _POOLED_AT_ONCE)
            own = replace(job, inputs=job.inputs[part], queries=job.queries and job.queries[part])
            pooled = Pooled(next(self._ids), own, self._tokenizer, self._limits)
            with self._lock:
                try:
                    self._engine.submit(pooled.request)
                    while not pooled.done:
                        pooled.feed(each for each in self._engine.read() if each.request_id == pooled.request.id)
                finally:
                    self._engine.abort(pooled.request.id)
            yield pooled

    def _prepare(self, given: PromptInput | Chat, params: SamplingParams, priority: int) -> tuple[Request, str | None]:
        """The request, and its prompt's text if it has one."""
        prompt, text, salt = read_prompt(given)
        request = prepare(
            next(self._ids), [prompt], params, self._tokenizer, self._limits, cache_salt=salt, fit_max_tokens=True
        )
        priority = max(-MAX_PRIORITY, min(whole_number("priority", priority), MAX_PRIORITY))
        return replace(request, priority=priority), self._tokenizer.render(prompt) if isinstance(prompt, Chat) else text

    def _follow(self, running: dict[str, tuple[Assembler, RequestOutput]], bar: "tqdm[Any]") -> None:
        tokens = 0
        while running:
            ended = 0
            for output in self._engine.read():
                tokens += len(output.tokens)
                if output.request_id in running and self._take(output, *running[output.request_id]):
                    del running[output.request_id]
                    ended += 1
            bar.set_postfix_str(f"{tokens} tokens", refresh=False)
            bar.miniters = 0  # or the token count would stand still until a prompt ends
            bar.update(ended)

    def _take(self, output: Output, assembler: Assembler, result: RequestOutput) -> bool:
        """True when the request has ended."""
        try:
            deltas, stopped = assembler.feed([output])
        except RequestError as error:
            self._engine.abort(output.request_id)
            result.error = error.message
            for choice in result.outputs:
                choice.finish_reason = choice.finish_reason or error.reason.value
            return True
        for index in stopped:
            self._engine.abort(output.request_id, index)
        for delta in deltas:
            collect(result, delta, assembler)
        return assembler.done
