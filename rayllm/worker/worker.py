"""One rank's start-up, in order: check, load or attach, size the KV pool, warm up. It needs no channel."""

import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch

from rayllm.checkpoint import metadata_folder, tokenizer_folder, weight_files
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, EngineError, TransientError
from rayllm.keeper.link import KeeperLink
from rayllm.kernels import select
from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import StepShape
from rayllm.models.decoder import Decoder, example_norm, load_decoder
from rayllm.models.drafters.heads import DraftHead, load_head
from rayllm.models.encoder import load_encoder
from rayllm.models.families.registry import read_architecture
from rayllm.models.families.shapes import built_in_shape
from rayllm.models.interface import Model, VisionEncoder
from rayllm.models.layout import Layout, rank_layouts
from rayllm.models.loader.dummy import DummyWeights
from rayllm.models.loader.parts import PartLoader
from rayllm.models.loader.real_tokens import count_real_tokens
from rayllm.models.loader.source import NoSource, WeightSource
from rayllm.models.loader.weights import Weights
from rayllm.models.lora.slots import AdapterSlots
from rayllm.models.pooler import load_pooler
from rayllm.parallel.peers import Peers
from rayllm.protocol.cache import KVPool, block_bytes, block_pages
from rayllm.protocol.request import Limits
from rayllm.protocol.startup import Stage
from rayllm.protocol.step import ModelRunnerOutput, Prefetch, Prefetched, Ready, SchedulerOutput
from rayllm.protocol.transfer import KVRead, KVReadDone
from rayllm.worker import host, memory
from rayllm.worker.connectors.blocks import STAGED_BYTES
from rayllm.worker.connectors.transfers import PASSAGE_BYTES, Transfers
from rayllm.worker.extras import Extras
from rayllm.worker.kept.manifest import Settled, kv_format
from rayllm.worker.kept.memory import ModelMemory, open_memory
from rayllm.worker.kv_memory import KVMemory
from rayllm.worker.model_runner import ModelRunner
from rayllm.worker.rank import Rank
from rayllm.worker.speculation.setup import Speculation
from rayllm.worker.stages import Stages
from rayllm.worker.warmup import WarmUp

_WARM_UP_TOKENS = 4
# Steps that give the driver's cost model its first figures. On a GPU, small ones show only what launching costs.
_TIMED_TOKENS = {"cpu": (1, 1, 8, 64), "cuda": (1, 1, 8, 64, 512, 2048)}
_SEGMENT_BYTES = 2 << 20  # torch rounds each of the pool's tensors up to a multiple of this


class Worker:
    """For use without a driver: `with Worker(config) as worker: worker.load(); worker.execute(step)`."""

    def __init__(
        self,
        config: ModelConfig,
        peers: Peers | None = None,
        device_index: int = 0,
        stages: Stages | None = None,
        transfers: bool = False,
    ) -> None:
        self._listens = transfers
        self._transfers: Transfers | None = None
        self._config = config
        self._peers = peers or Peers()
        if self._peers.size != config.world_size:
            raise ValueError(f"A replica has {config.world_size} ranks: pass `peers` of that size.")
        self._stages = stages or Stages()
        self._stages.enter(Stage.METADATA)
        if not built_in_shape(config):
            metadata_folder(config, self._stages.advance)  # another node than the driver's may not have it yet
        self._architecture = read_architecture(config)
        self._layouts = rank_layouts(self._architecture, config.tensor_parallel_size)
        self._rank = Rank(config, self._peers, device_index, self._stages)
        self._device = self._rank.device
        self._on_gpu = self._device.type == "cuda"
        self._step_tokens = memory.step_tokens(config, self._architecture, self._on_gpu)
        self._runner: ModelRunner | None = None
        self._drafter: Model | DraftHead | None = None
        self._extras = Extras()
        self._tower_notices: tuple[str, ...] = ()
        self.runs_ahead = select.uses_triton(config, self._device)  # `launch` returns before the step has run

    def load(self, calibrate: bool = False, keeper: KeeperLink | None = None, standby: bool = False) -> Ready:
        try:
            return self._start(calibrate, keeper, standby)
        except torch.OutOfMemoryError as error:
            if standby:  # the settings do work, for the group that is serving
                raise EngineError(
                    "The GPU has no room for a standby. Lower `kv_cache_memory_bytes` or `standby_workers`. "
                    f"Torch said: {error}"
                ) from None
            raise ConfigError(
                f"{self._config.model!r} ran out of GPU memory while starting. Lower `max_num_batched_tokens`, "
                "`max_num_seqs`, `kv_cache_memory_bytes` or `gpu_memory_utilization`, or raise "
                f"`tensor_parallel_size`. Torch said: {error}"
            ) from None

    def execute(self, step: SchedulerOutput, read_masks: Callable[[], bytes] = bytes) -> ModelRunnerOutput:
        return self.launch(step, read_masks)()

    def launch(self, step: SchedulerOutput, read_masks: Callable[[], bytes] = bytes) -> Callable[[], ModelRunnerOutput]:
        """Start a step, and return a function that waits for its output."""
        if self._runner is None:
            raise RuntimeError("The worker holds no model: call `load` first.")
        if self._transfers:
            self._transfers.enter(step.epoch)
        return self._runner.launch(step, read_masks)

    @property
    def answers(self) -> bool:
        """Whether this is the one rank whose outputs are whole."""
        return self._rank.group.rank == 0 and self._rank.pipe.last

    def prefetch(self, order: Prefetch, report: Callable[[Prefetched], None] = lambda news: None) -> None:
        """Returns at once. `report` is called in other threads."""
        self._extras.prefetch(order, report)

    def read_kv(self, order: KVRead, report: Callable[[KVReadDone], None]) -> None:
        """Likewise."""
        assert self._runner is not None
        assert self._transfers is not None
        self._transfers.enter(order.epoch)
        self._runner.vacate(order.ours, order.swap_out, order.swap_in)
        self._transfers.read(order, report)

    def close(self) -> None:
        if self._transfers:
            self._transfers.close()
            self._transfers = None
        self._drop_runner()
        self._extras.close()
        self._extras = Extras()
        self._drafter = None
        self._rank.close()
        host.release_memory(collect=True)
        if self._on_gpu:
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, calibrate: bool, keeper: KeeperLink | None, standby: bool) -> Ready:
        config, device, rank, index = self._config, self._device, self._rank, self._peers.rank
        weight_bytes = self._layouts[index].weight_bytes(self._declared_dtype().itemsize)
        held = open_memory(config, index, device, weight_bytes, keeper, standby, rank.exchange)
        model, kernels, settled = self._attach(held, held.settled) if held.settled else self._load(held)

        self._stages.enter(Stage.WARM_UP)
        max_len, context = settled.max_model_len, min(_WARM_UP_TOKENS, settled.max_model_len)
        warm_up = self._new_runner(model, kernels, settled.real_tokens, held.cache, settled.pool, max_len)
        warm_up.run_every_path(min(2, config.max_num_seqs), context + 1, context)
        sizes = [min(size, self._step_tokens, max_len - 1) for size in _TIMED_TOKENS[device.type] if calibrate]
        timings = tuple((size, warm_up.time_prompt(size)) for size in sizes)
        draft_timings = warm_up.time_drafts(max(sizes, default=0))
        kv_id = held.commit(settled)
        if self._listens:
            self._transfers = Transfers(warm_up.runner.blocks, self._peers)
        return Ready(
            Limits(max_len, model.vocab_size),
            settled.pool,
            self._step_tokens,
            device.type,
            settled.dtype,
            settled.notices
            + held.notices
            + rank.group.notices
            + self._tower_notices
            + select.kernel_notices(config, kernels),
            timings,
            kv_id,
            warm_up.speculation,
            draft_timings,
            self._architecture.together,
            memory.encoding_tokens(self._architecture),
            warm_up.generates,
            kv_format(config, self._architecture, kernels, settled.dtype),
            self._transfers.address if self._transfers else None,
        )

    def _attach(self, held: ModelMemory, settled: Settled) -> tuple[Model, Kernels, Settled]:
        """All the memory is there already, so there is nothing to fetch, to check or to measure."""
        self._meet()
        self._rank.run_preflight(self._declared_dtype())
        dtype = select.DTYPES[settled.dtype]
        kernels = self._compile(dtype)
        return self._build(held, NoSource(), NoSource(), dtype, kernels), kernels, settled

    def _load(self, held: ModelMemory) -> tuple[Model, Kernels, Settled]:
        config, model, rank, stages = self._config, self._architecture, self._rank, self._stages
        host_bytes = host.available_memory_bytes()
        free_bytes = self._gpu_room_bytes() if self._on_gpu else host_bytes
        # No rank leaves the meeting before all have measured, so none has yet taken any of that memory.
        sharers, first_on_host = self._meet()
        memory.check_swap_room(config, host_bytes, len(sharers))
        layout = self._layouts[self._peers.rank]
        if self._on_gpu:
            sharers = [layout]
        else:
            free_bytes -= len(sharers) * memory.swap_bytes(config)
        if model.dtype:  # a model that cannot fit is refused before it is downloaded
            self._spare_bytes(self._dtype(select.DTYPES[model.dtype]), sharers, free_bytes)
        rank.run_preflight(self._declared_dtype())

        weights, stored_dtype = self._find_weights(config, layout, first_on_host)
        drafters = (
            self._find_weights(config.draft or config, layout.drafter, first_on_host)[0] if layout.drafter else weights
        )
        dtype = self._dtype(stored_dtype)
        spare_bytes = self._spare_bytes(dtype, sharers, free_bytes)

        kernels = self._compile(dtype)
        real_tokens = model.vocab_size
        if not built_in_shape(config):
            real_tokens = count_real_tokens(tokenizer_folder(config), model.vocab_size)
        if model.drafter and model.drafter.vocab_size < real_tokens:
            raise ConfigError(
                f"In `speculative_config`, the draft model has {model.drafter.vocab_size} tokens, but "
                f"{config.model!r} has {real_tokens}. Choose one with the same tokenizer."
            )
        value_bytes = kernels.cache_dtype.itemsize

        def size_cache(spare_bytes: int) -> memory.CacheSize:
            return memory.size_cache(
                config, sharers, value_bytes, spare_bytes, self._on_gpu, partial(self._least, "blocks")
            )

        # Only a GPU's default has to wait for the weights. Otherwise a context that is too long is refused first.
        cache = size_cache(spare_bytes) if config.kv_cache_memory_bytes or not self._on_gpu else None

        decoder = self._build(held, weights, drafters, dtype, kernels)
        block = block_bytes(decoder.cache_specs, value_bytes)
        if cache is None:
            stages.enter(Stage.PROFILE)
            room = self._profile(partial(self._new_runner, decoder, kernels, real_tokens, KVMemory()), value_bytes)
            if held.kept:
                room -= memory.standby_bytes(config, memory.CUDA_CONTEXT_BYTES + max(0, spare_bytes - room))
            cache = size_cache(max(0, room - block))  # less the scratch block
        pool = replace(cache.pool, num_host_blocks=self._least("host blocks", memory.swap_bytes(config) // block))
        name = str(dtype).removeprefix("torch.")
        return decoder, kernels, Settled(name, real_tokens, pool, cache.max_model_len, cache.notices)

    def _compile(self, dtype: torch.dtype) -> Kernels:
        self._stages.enter(Stage.COMPILE)
        select.precompile(self._config, self._device, dtype)
        return select.select_kernels(self._config, self._device, dtype)

    def _build(
        self, held: ModelMemory, source: WeightSource, drafters: WeightSource, dtype: torch.dtype, kernels: Kernels
    ) -> Model:
        model, rank, stages = self._architecture, self._rank, self._stages
        layout = self._layouts[self._peers.rank]
        rank.tune(*example_norm(model, kernels))  # before loading, so that a failure costs less

        def loaded(layers: int) -> None:
            stages.advance(layers, len(layout.own))
            host.release_memory(collect=False)  # a layer's passing copies would otherwise pile up in the heap

        stages.enter(Stage.LOAD, len(layout.own))
        held.begin_weights(kernels)
        shared = dtype, kernels, rank.group
        slots = AdapterSlots(layout, kernels, self._config, self._step_tokens) if self._config.enable_lora else None
        load = model.load or partial(load_encoder if model.encoder else load_decoder, adapters=slots)
        decoder = load(layout, source, *shared, loaded)
        if slots:
            slots.check_bound()
        pooler = load_pooler(PartLoader(layout, source, dtype, kernels, layout.outer))
        self._extras = Extras(slots, model.vision, self._load_tower(kernels), pooler, stages.tick)
        if (draft := layout.drafter) and draft.architecture.draft_head:
            assert isinstance(decoder, Decoder)
            decoder, self._drafter = load_head(decoder, draft, drafters, *shared)
        elif draft:
            self._drafter = (draft.architecture.load or load_decoder)(draft, drafters, *shared, lambda _: stages.tick())
        held.end_weights()
        rank.exchange("loaded", None)
        return decoder

    def _load_tower(self, kernels: Kernels) -> VisionEncoder | None:
        if self._architecture.vision is None:
            return None
        from rayllm.models.transformers_backend.vision_tower import VisionTower

        try:
            return VisionTower(self._config, self._device, kernels.activation_dtype)
        except ConfigError as error:
            if self._config.demands_images or isinstance(error, TransientError):
                raise
            self._tower_notices = (f"{error} Requests with images will fail.",)
            return None

    def _meet(self) -> tuple[list[Layout], bool]:
        """Divide the host's cores. Return the ranks on this host, this one too, and whether it is the first."""
        here = f"{socket.gethostname()} {self._peers.host}"
        places = self._rank.exchange("host", here)
        neighbours = [layout for layout, place in zip(self._layouts, places, strict=True) if place == here]
        torch.set_num_threads(max(1, host.usable_cores() // len(neighbours)))  # over Ray's OMP_NUM_THREADS=1
        return neighbours, places.index(here) == self._peers.rank

    def _declared_dtype(self) -> torch.dtype:
        return self._dtype(select.DTYPES[self._architecture.dtype or "float16"])

    def _dtype(self, stored: torch.dtype) -> torch.dtype:
        return select.select_dtype(self._config, self._device, stored, self._architecture.overflows_float16)

    def _spare_bytes(self, dtype: torch.dtype, sharers: list[Layout], free_bytes: int) -> int:
        if widened := select.widened_dtype(self._config, self._device, dtype):
            weight_bytes = widened.itemsize * sum(
                each.num_parameters() for one in sharers for each in (one, one.drafter) if each
            )
        else:
            weight_bytes = sum(sharer.weight_bytes(dtype.itemsize) for sharer in sharers)
        weight_bytes += sum(
            memory.extra_bytes(self._config, each, dtype.itemsize if self._on_gpu else 4) for each in sharers
        )
        memory.check_room(self._config, weight_bytes, free_bytes, len(sharers), self._on_gpu)
        return free_bytes - weight_bytes

    def _least(self, topic: str, count: int) -> int:
        return int(min(self._rank.exchange(topic, count)))

    def _find_weights(
        self, config: ModelConfig, layout: Layout, first_on_host: bool
    ) -> tuple[WeightSource, torch.dtype]:
        """The weights, and the type in which they are stored."""
        if config.load_format == "dummy":
            return DummyWeights(self._device), select.DTYPES[layout.architecture.dtype or "float32"]
        self._stages.enter(Stage.DOWNLOAD)
        if first_on_host:
            weight_files(config, self._stages.advance)
        self._rank.exchange("fetched" if layout in self._layouts else "fetched drafter", None)
        weights = Weights(config.model, weight_files(config, self._stages.advance), layout.whole())
        return weights, weights.dtype

    def _new_runner(
        self, model: Model, kernels: Kernels, real_tokens: int, cache: KVMemory, pool: KVPool, max_len: int
    ) -> WarmUp:
        config, layout, rows = self._config, self._layouts[self._peers.rank], self._config.max_num_seqs
        limits = memory.speculation_limits(
            config, self._architecture, max_len, self._step_tokens, self._on_gpu or self.runs_ahead
        )
        speculation = Speculation.of(config, limits, self._drafter, layout, self._step_tokens) if limits else None
        features = self._stages.tick, speculation, self._extras, self._step_tokens, self._rank.pipe
        sizes = real_tokens, pool, cache, rows, max_len
        self._runner = ModelRunner(model, kernels, self._rank.group, *sizes, *features, self._architecture.hidden_size)
        if self._rank.captures:
            with self._stages.within(Stage.CAPTURE):
                largest = StepShape(rows, self._step_tokens, self._step_tokens, max_len)
                self._runner.capture(largest, self._stages.advance)
        generates = self._architecture.pooling is None
        return WarmUp(self._runner, len(pool.windows), model.vocab_size, self._runner.scratch_block, limits, generates)

    def _profile(self, new_runner: Callable[[KVPool, int], WarmUp], value_bytes: int) -> int:
        """The bytes of this GPU that are left for the pool, beside the graphs, while the worst step runs."""
        device, max_len = self._device, self._config.max_model_len or self._architecture.max_positions
        # Graphs hold the pool's addresses, so those that are measured here cannot be the ones that serve.
        warm_up = new_runner(memory.empty_pool(self._layouts[0], value_bytes), max_len)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        warm_up.run_every_path(self._config.max_num_seqs, self._step_tokens, max_len)
        if self._extras.tower:
            self._extras.tower.encode_largest()
        del warm_up
        torch.cuda.synchronize(device)
        # Read while all is still held: the driver's own memory for graphs shows only in what is free.
        room = self._gpu_room_bytes() - (torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device))
        self._drop_runner()
        host.release_memory(collect=True)
        torch.cuda.empty_cache()
        rounding = _SEGMENT_BYTES * block_pages(self._layouts[self._peers.rank].cache_specs())
        hidden_bytes = self._step_tokens * self._architecture.hidden_size * self._declared_dtype().itemsize
        room -= self._rank.pipe.copies_held * hidden_bytes
        return room - rounding - 2 * STAGED_BYTES * bool(self._config.swap_space) - PASSAGE_BYTES * self._listens

    def _drop_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _gpu_room_bytes(self) -> int:
        return memory.gpu_room_bytes(self._config, *torch.cuda.mem_get_info(self._device))
