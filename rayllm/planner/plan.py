"""The ways to run a model on some GPUs, and the choice among them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from rayllm.config import ModelConfig
from rayllm.core.capacity import Capacity
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.families.registry import read_architecture, with_whole_experts
from rayllm.models.layout import Layout
from rayllm.models.quant.formats import AT_LOAD
from rayllm.models.stages import with_stages
from rayllm.planner import footprint
from rayllm.planner.cards import CARDS, MAX_LINKED, Card
from rayllm.planner.footprint import Footprint, Precision
from rayllm.planner.speed import estimate
from rayllm.planner.split import Estimate, best_split, combined
from rayllm.planner.traffic import Forecast, Workload
from rayllm.replica_config import PrefillConfig
from rayllm.worker.memory import speculation_limits

NEAR_BEST = 0.9  # among options with this share of the best rate, the widest wins: it answers soonest
SPLIT_GAIN = 2.0  # split prefill must shorten the time between tokens so many times, at NEAR_BEST of the rate
_MAX_STAGES = 8
_SLICE_COLUMNS = 128  # of an expert. A narrower slice wastes most of a tile, and cuts a block of quantized weights


@dataclass(frozen=True, slots=True)
class Option:
    """Without a footprint it does not fit, and `problem` says why."""

    config: ModelConfig
    precision: Precision
    footprint: Footprint | None = None
    forecast: Forecast | None = None  # for one replica, on GPUs only
    problem: str = ""

    @property
    def prefill_replicas(self) -> int:
        return prefill.scaling.first_replicas if (prefill := self.config.prefill) else 0

    @property
    def gpus(self) -> int:
        return self.config.world_size * (self.config.num_replicas + self.prefill_replicas)

    @property
    def sustained_per_s(self) -> float:
        return self.config.num_replicas * self.forecast.sustained.requests_per_s if self.forecast else 0.0

    def max_running(self, workload: Workload) -> int:
        """On all replicas."""
        held = workload.room(self.footprint.cache.pool, self.footprint.chunk) if self.footprint else 0
        return self.config.num_replicas * min(held, self.config.max_num_seqs)


@dataclass(frozen=True, slots=True)
class Plan:
    model: Architecture
    workload: Workload
    card: Card | None  # None for this machine's CPU
    gpus: int
    chosen: Option  # it fits
    options: tuple[Option, ...] = ()
    reasons: tuple[str, ...] = ()  # for its layout

    def parameters(self) -> tuple[int, int]:
        """All of them, and those that one token uses."""
        layout = Layout(self.model, self.model.shards(1)[0])
        return layout.num_parameters(), round(sum(each.spec.active * each.num_parameters for each in layout.weights()))

    def settings(self) -> dict[str, object]:
        """The chosen option as an entry of `models`."""
        config, default = self.chosen.config, ModelConfig("")
        names = ModelConfig.__dataclass_fields__
        own = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(default, name)}
        for name, nested in (
            ("speculative_config", config.speculative_config),
            ("prefill_config", config.prefill_config),
        ):
            if nested:
                own[name] = {key: each for key, each in asdict(nested).items() if each not in (None, ())}
        return own


def plan_cpu(settings: Mapping[str, object], workload: Workload) -> Plan:
    """Memory only: a CPU's speed is better measured than guessed."""
    from rayllm.kernels.cpu.jit import CONVERTS_FLOAT16  # imports numba, which plans for GPUs need not wait for

    config = replace(ModelConfig.parse(settings), device="cpu")
    if workload.request_rate:
        raise ConfigError("--request-rate needs --gpu, because a plan for a CPU has no speeds.")
    model = _read_model(config, workload)
    if config.kv_cache_dtype == "fp8":
        raise ConfigError("`kv_cache_dtype: fp8` is for GPUs. Pass --gpu, or leave it out.")
    dtype = model.dtype if config.dtype == "auto" else config.dtype
    if dtype is None:
        raise ConfigError(f"The config.json of {config.model!r} does not give the type of its weights. Pass --dtype.")
    values = 4 if dtype == "float32" else 2
    precision = Precision(values, values if CONVERTS_FLOAT16 else 4, model.quantization)
    memory = footprint.on_cpu(config, model, precision)
    _check_holds_one(memory, workload)
    return Plan(model, workload, None, 0, Option(config, precision, memory))


def plan_gpus(
    settings: Mapping[str, object], workload: Workload, card: Card, gpus: int | None, may_split: bool = True
) -> Plan:
    """Chooses the layout, as far as `settings` leave it open. With no `gpus`, takes the fewest that will do."""
    config = replace(ModelConfig.parse(settings), device="cuda")
    model = _read_model(config, workload)
    if config.dtype == "float32":
        raise ConfigError("There are no figures for float32 on a GPU. Leave out --dtype: the default is 16-bit.")
    if config.dtype == "float16" and model.overflows_float16:
        raise ConfigError(f"`dtype` is float16, which the activations of {config.model!r} overflow. Leave it out.")
    fixed = config.tensor_parallel_size if "tensor_parallel_size" in settings else None
    if fixed and fixed > MAX_LINKED:
        raise ConfigError(f"--tensor-parallel-size is {fixed}, but a stage is on one host. Use at most {MAX_LINKED}.")
    if gpus and config.pipeline_parallel_size > 1 and config.world_size > gpus:
        raise ConfigError(f"A replica has {config.world_size} ranks, but --gpus is {gpus}. Each needs its own GPU.")
    if fixed and gpus and fixed > gpus:
        raise ConfigError(f"--tensor-parallel-size is {fixed}, but --gpus is {gpus}. Each rank needs its own GPU.")
    search = _Search(config, model, workload, "enable_expert_parallel" not in settings)
    precision = Precision(2, 1 if config.kv_cache_dtype == "fp8" else 2, model.quantization)
    if precision.cache == 1 and not card.multiplies_fp8:
        raise ConfigError(
            f"The {card.name} cannot hold an fp8 cache: that takes Ada or later. Leave out --kv-cache-dtype."
        )
    if deepened := "pipeline_parallel_size" not in settings and search.deepened(card, precision, fixed, gpus):
        search = deepened
    stages, spare = search.config.pipeline_parallel_size, config.prefill.scaling.first_replicas if config.prefill else 0
    narrowest = stages * (fixed or search.fewest(card, precision) or MAX_LINKED)
    gpus = gpus or search.for_rate(card, precision, fixed) or narrowest * (1 + spare)
    sizes = [
        size
        for size in sorted({*search.sizes(gpus // stages), fixed or 1}, reverse=True)
        if gpus // (size * stages) > spare
    ]
    if not sizes or (fixed and fixed not in sizes):
        raise ConfigError(
            f"--gpus is {gpus}, which leaves no decoder beside the replicas of `prefill_config`. Raise it."
        )
    options = [
        search.option(card, size, gpus // (size * stages) - spare, each)
        for each in _precisions(model, card)
        for size in sizes
    ]
    allowed = [o for o in options if o.precision == precision and fixed in (None, o.config.tensor_parallel_size)]
    best = max(option.sustained_per_s for option in allowed)
    if not best:
        size = allowed[0].config.tensor_parallel_size
        lines = [f"It does not fit on {size * stages} x {card.name}. {allowed[0].problem}", search.what_fits(precision)]
        for flag, lower in _savings(precision):
            if search.option(card, size, 1, lower).footprint:
                lines.append(f"It would also fit on {size * stages} x {card.name} with {flag}.")
                break
        raise ConfigError("\n".join(lines))
    if best < (target := workload.request_rate or 0.0):
        raise ConfigError(
            f"--request-rate is {target:g}, but {gpus} x {card.name} would sustain only {best:.3g} requests a second. "
            f"That rate takes {search.for_rate(card, precision, fixed) or 'more'} of them: leave out --gpus."
        )
    chosen = next(option for option in allowed if option.sustained_per_s >= max(NEAR_BEST * best, target))
    reasons = [*_shape_reasons(chosen, card, bool(deepened), search.chooses_experts)]
    if may_split and not spare and workload.output_len > 1 and (split := search.split(card, allowed, workload)):
        assert chosen.forecast is not None
        assert split.forecast is not None
        gaps_s = [each.sustained.between_tokens_s for each in (chosen.forecast, split.forecast)]
        share, options = split.sustained_per_s / chosen.sustained_per_s, [*options, split]
        pays = gaps_s[0] >= SPLIT_GAIN * gaps_s[1] and split.sustained_per_s >= max(NEAR_BEST * best, target)
        reasons.append(
            f"{'Split prefill' if pays else 'No split prefill'}: it gives {1000 * gaps_s[1]:.0f} ms between tokens in "
            f"place of {1000 * gaps_s[0]:.0f}, at {share:.0%} of the rate. It is chosen if it halves that time at "
            f"{NEAR_BEST:.0%}."
        )
        if pays:
            chosen, reasons = split, [*_shape_reasons(split, card, bool(deepened), search.chooses_experts), reasons[-1]]
    return Plan(model, workload, card, gpus, chosen, tuple(options), tuple(reasons))


def _shape_reasons(option: Option, card: Card, deepened: bool, chose_experts: bool) -> Iterator[str]:
    config = option.config
    if deepened:
        yield (
            f"{config.pipeline_parallel_size} pipeline stages: it fits on no fewer with this {card.name}. Stages can "
            "be on different hosts: they pass a token on once, where tensor ranks exchange it twice in every layer."
        )
    if chose_experts and config.enable_expert_parallel:
        yield (
            f"Whole experts: a slice for each of {config.tensor_parallel_size} ranks would be no multiple of "
            f"{_SLICE_COLUMNS} columns, which wastes tiles and cuts blocks of quantized weights."
        )
    if config.tensor_parallel_size > 1:
        yield f"Tensor size {config.tensor_parallel_size}: the widest allowed with {NEAR_BEST:.0%} of the best rate."


def _precisions(model: Architecture, card: Card) -> list[Precision]:
    """The model's own weights with each cache that the card can hold; then, if they are not quantized, fp8 ones."""
    own = [Precision(2, cache, model.quantization) for cache in ((2, 1) if card.multiplies_fp8 else (2,))]
    return own if model.quantization else [*own, replace(own[-1], quantization=AT_LOAD["fp8"])]


def _savings(precision: Precision) -> Iterator[tuple[str, Precision]]:
    """The flags that would save memory, the mildest first."""
    smaller = replace(precision, quantization=precision.quantization or AT_LOAD["fp8"])
    yield "--kv-cache-dtype fp8", replace(precision, cache=1)
    yield "--quantization fp8", smaller
    yield "--quantization fp8 --kv-cache-dtype fp8", replace(smaller, cache=1)


@dataclass(frozen=True, slots=True)
class _Search:
    config: ModelConfig
    model: Architecture
    workload: Workload
    chooses_experts: bool

    def deepened(self, card: Card, precision: Precision, fixed: int | None, gpus: int | None) -> "_Search | None":
        """With the fewest pipeline stages on which the model fits, if that is several and it has a host for each."""
        width = fixed or MAX_LINKED
        for stages in range(1, 1 + min(_MAX_STAGES, (gpus or MAX_LINKED * _MAX_STAGES) // MAX_LINKED)):
            with suppress(ConfigError):
                config = replace(self.config, pipeline_parallel_size=stages)
                search = replace(self, config=config, model=with_stages(config, self.model))
                if search.option(card, min(width, search.sizes(MAX_LINKED)[-1]), 1, precision).footprint:
                    return search if stages > 1 else None
        return None

    def split(self, card: Card, ordinary: list[Option], workload: Workload) -> Option | None:
        """The fastest way to give prompts replicas of their own, if one takes more than a step."""
        found = []
        for option in ordinary:
            replicas, memory = option.config.num_replicas, option.footprint
            if memory and replicas > 1 and workload.input_len - workload.cached_len > memory.chunk:
                count = best_split(self._estimator(card, option.config, option.precision, memory), workload, replicas)
                search = replace(self, config=replace(self.config, prefill_config=PrefillConfig(count)))
                found.append(
                    search.option(card, option.config.tensor_parallel_size, replicas - count, option.precision)
                )
        return max(found, key=lambda each: each.sustained_per_s, default=None)

    def sizes(self, gpus: int) -> list[int]:
        """Those that use every GPU, and those that are likely to divide the heads evenly."""
        most = min(gpus, MAX_LINKED, Layout(self.model, self.model.shards(1)[0]).num_heads)
        return [size for size in range(1, most + 1) if gpus % size == 0 or size.bit_count() == 1]

    def option(self, card: Card, size: int, replicas: int, precision: Precision) -> Option:
        cache_dtype = "fp8" if precision.cache == 1 else "auto"
        config = replace(self.config, tensor_parallel_size=size, num_replicas=replicas, kv_cache_dtype=cache_dtype)
        if config.world_size > MAX_LINKED and config.pipeline_parallel_size > 1:
            config = replace(config, nnodes=config.fewest_nodes(MAX_LINKED))
        if self.chooses_experts and _slices_badly(self.model, size):
            config = replace(config, enable_expert_parallel=True)
        if precision.quantization and precision.quantization.at_load:
            config = replace(config, quantization=precision.quantization.method)
        if cache_dtype == "fp8" and not card.multiplies_fp8:
            return Option(config, precision, problem="no fp8 on this card")
        try:
            memory = footprint.on_gpu(config, self._as_laid_out(config), card, precision)
            _check_holds_one(memory, self.workload)
        except ConfigError as error:
            return Option(config, precision, problem=str(error))
        one_replica, rate = self._estimator(card, config, precision, memory), self.workload.request_rate
        if prefill := config.prefill:
            found = combined(one_replica, self.workload, prefill.scaling.first_replicas, replicas)
        else:
            found = one_replica(replace(self.workload, request_rate=rate and rate / replicas))
        return Option(config, precision, memory, found)

    def _estimator(self, card: Card, config: ModelConfig, precision: Precision, memory: Footprint) -> Estimate:
        capacity = Capacity(
            pool=memory.cache.pool,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=memory.chunk,
            max_step_time_s=config.max_step_time_s,
            stages=config.pipeline_parallel_size,
        )
        model, size = self._as_laid_out(config), config.tensor_parallel_size
        drafts = speculation_limits(config, model, memory.cache.max_model_len, memory.chunk, on_gpu=True)
        return lambda workload: estimate(model, card, size, precision, workload, capacity, drafts)

    def _as_laid_out(self, config: ModelConfig) -> Architecture:
        return with_whole_experts(self.model) if config.enable_expert_parallel else self.model

    def for_rate(self, card: Card, precision: Precision, fixed: int | None) -> int | None:
        """The fewest GPUs that sustain the target, if there is one and the model fits."""
        if not (target := self.workload.request_rate):
            return None
        sizes = [fixed] if fixed else self.sizes(MAX_LINKED)
        rates = {size: self.option(card, size, 1, precision).sustained_per_s for size in sizes}
        stages = self.config.pipeline_parallel_size
        return min((stages * size * math.ceil(target / rate) for size, rate in rates.items() if rate), default=None)

    def fewest(self, card: Card, precision: Precision) -> int | None:
        return next((size for size in self.sizes(MAX_LINKED) if self.option(card, size, 1, precision).footprint), None)

    def what_fits(self, precision: Precision) -> str:
        if fits := [f"{size} x {card.name}" for card in CARDS if (size := self.fewest(card, precision))]:
            return f"With these settings it would fit on any of: {', '.join(fits)}."
        return f"With these settings it fits on no host of up to {MAX_LINKED} GPUs that the planner knows."


def _slices_badly(model: Architecture, ranks: int) -> bool:
    """Only quantized experts count: 16-bit ones can be sliced anywhere, and slices give ranks equal work."""
    layout = Layout(model, model.shards(1)[0])
    experts = [each.spec for each in layout.weights() if each.spec.key == "expert_out" and layout.format(each)]
    return (
        ranks > 1
        and not model.load
        and any(each.copies >= ranks and each.columns[0].size % (ranks * _SLICE_COLUMNS) for each in experts)
    )


def _read_model(config: ModelConfig, workload: Workload) -> Architecture:
    if workload.shared_prefix and not config.enable_prefix_caching:
        raise ConfigError("--shared-prefix saves nothing without `enable_prefix_caching`. Leave out one of the flags.")
    model = read_architecture(replace(config, load_format="dummy"))  # so a well-known model needs no files
    if model.pooling:
        raise ConfigError(f"{config.model!r} embeds or scores, and the planner knows only models that generate.")
    if workload.length > (config.max_model_len or model.max_positions):
        bound = (
            f"`max_model_len` is {config.max_model_len:,}"
            if config.max_model_len
            else f"{config.model!r} has a context of {model.max_positions:,}"
        )
        raise ConfigError(
            f"--input-len and --output-len come to {workload.length:,} tokens, but {bound}. Shorten one of them."
        )
    return model


def _check_holds_one(memory: Footprint, workload: Workload) -> None:
    if not memory.holds(workload.length):
        raise ConfigError(
            f"One request takes {workload.length:,} tokens, but the KV cache would hold "
            f"{memory.cache.max_model_len:,}. Shorten the requests, or give the cache more memory."
        )
