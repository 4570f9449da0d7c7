"""The ways to run a model on some GPUs, and the choice among them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from rayllm.config import ModelConfig
from rayllm.core.capacity import Capacity
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.families.registry import read_architecture
from rayllm.models.layout import Layout
from rayllm.models.quant.formats import AT_LOAD
from rayllm.planner import footprint
from rayllm.planner.cards import CARDS, MAX_LINKED, Card
from rayllm.planner.footprint import Footprint, Precision
from rayllm.planner.speed import estimate
from rayllm.planner.traffic import Forecast, Workload
from rayllm.worker.memory import speculation_limits

NEAR_BEST = 0.9  # among options with this share of the best rate, the widest wins: it answers soonest


@dataclass(frozen=True, slots=True)
class Option:
    """Without a footprint it does not fit, and `problem` says why."""

    config: ModelConfig
    precision: Precision
    footprint: Footprint | None = None
    forecast: Forecast | None = None  # for one replica, on GPUs only
    problem: str = ""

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

    def parameters(self) -> tuple[int, int]:
        """All of them, and those that one token uses."""
        layout = Layout(self.model, self.model.shards(1)[0])
        return layout.num_parameters(), round(sum(each.spec.active * each.num_parameters for each in layout.weights()))

    def settings(self) -> dict[str, object]:
        """The chosen option as an entry of `models`."""
        config, default = self.chosen.config, ModelConfig("")
        names = ModelConfig.__dataclass_fields__
        own = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(default, name)}
        if speculation := config.speculative_config:
            own["speculative_config"] = {key: each for key, each in asdict(speculation).items() if each is not None}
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


def plan_gpus(settings: Mapping[str, object], workload: Workload, card: Card, gpus: int | None) -> Plan:
    """Chooses `tensor_parallel_size`, unless it is in `settings`. With no `gpus`, takes the fewest that will do."""
    config = replace(ModelConfig.parse(settings), device="cuda")
    model = _read_model(config, workload)
    if config.dtype == "float32":
        raise ConfigError("There are no figures for float32 on a GPU. Leave out --dtype: the default is 16-bit.")
    if config.dtype == "float16" and model.overflows_float16:
        raise ConfigError(f"`dtype` is float16, which the activations of {config.model!r} overflow. Leave it out.")
    fixed = config.tensor_parallel_size if "tensor_parallel_size" in settings else None
    if fixed and fixed > MAX_LINKED:
        raise ConfigError(f"--tensor-parallel-size is {fixed}, but plans cover one host. Use at most {MAX_LINKED}.")
    if fixed and gpus and fixed > gpus:
        raise ConfigError(f"--tensor-parallel-size is {fixed}, but --gpus is {gpus}. Each rank needs its own GPU.")
    search = _Search(config, model, workload)
    precision = Precision(2, 1 if config.kv_cache_dtype == "fp8" else 2, model.quantization)
    if precision.cache == 1 and not card.multiplies_fp8:
        raise ConfigError(
            f"The {card.name} cannot hold an fp8 cache: that takes Ada or later. Leave out --kv-cache-dtype."
        )
    gpus = gpus or search.for_rate(card, precision, fixed) or fixed or search.fewest(card, precision) or MAX_LINKED
    sizes = sorted({*search.sizes(gpus), fixed or 1}, reverse=True)
    options = [search.option(card, size, gpus // size, each) for each in _precisions(model, card) for size in sizes]
    allowed = [o for o in options if o.precision == precision and fixed in (None, o.config.tensor_parallel_size)]
    best = max(option.sustained_per_s for option in allowed)
    if not best:
        size = allowed[0].config.tensor_parallel_size
        lines = [f"It does not fit on {size} x {card.name}. {allowed[0].problem}", search.what_fits(precision)]
        for flag, lower in _savings(precision):
            if search.option(card, size, 1, lower).footprint:
                lines.append(f"It would also fit on {size} x {card.name} with {flag}.")
                break
        raise ConfigError("\n".join(lines))
    if best < (target := workload.request_rate or 0.0):
        raise ConfigError(
            f"--request-rate is {target:g}, but {gpus} x {card.name} would sustain only {best:.3g} requests a second. "
            f"That rate takes {search.for_rate(card, precision, fixed) or 'more'} of them: leave out --gpus."
        )
    chosen = next(option for option in allowed if option.sustained_per_s >= max(NEAR_BEST * best, target))
    return Plan(model, workload, card, gpus, chosen, tuple(options))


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

    def sizes(self, gpus: int) -> list[int]:
        """Those that use every GPU, and those that are likely to divide the heads evenly."""
        most = min(gpus, MAX_LINKED, Layout(self.model, self.model.shards(1)[0]).num_heads)
        return [size for size in range(1, most + 1) if gpus % size == 0 or size.bit_count() == 1]

    def option(self, card: Card, size: int, replicas: int, precision: Precision) -> Option:
        cache_dtype = "fp8" if precision.cache == 1 else "auto"
        config = replace(self.config, tensor_parallel_size=size, num_replicas=replicas, kv_cache_dtype=cache_dtype)
        if precision.quantization and precision.quantization.at_load:
            config = replace(config, quantization=precision.quantization.method)
        if cache_dtype == "fp8" and not card.multiplies_fp8:
            return Option(config, precision, problem="no fp8 on this card")
        try:
            memory = footprint.on_gpu(config, self.model, card, precision)
            _check_holds_one(memory, self.workload)
        except ConfigError as error:
            return Option(config, precision, problem=str(error))
        capacity = Capacity(
            pool=memory.cache.pool,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=memory.chunk,
            max_step_time_s=config.max_step_time_s,
        )
        rate = self.workload.request_rate
        workload = replace(self.workload, request_rate=rate and rate / replicas)
        drafts = speculation_limits(config, self.model, memory.cache.max_model_len, memory.chunk, on_gpu=True)
        return Option(
            config, precision, memory, estimate(self.model, card, size, precision, workload, capacity, drafts)
        )

    def for_rate(self, card: Card, precision: Precision, fixed: int | None) -> int | None:
        """The fewest GPUs that sustain the target, if there is one and the model fits."""
        if not (target := self.workload.request_rate):
            return None
        sizes = [fixed] if fixed else self.sizes(MAX_LINKED)
        rates = {size: self.option(card, size, 1, precision).sustained_per_s for size in sizes}
        return min((size * math.ceil(target / rate) for size, rate in rates.items() if rate), default=None)

    def fewest(self, card: Card, precision: Precision) -> int | None:
        return next((size for size in self.sizes(MAX_LINKED) if self.option(card, size, 1, precision).footprint), None)

    def what_fits(self, precision: Precision) -> str:
        if fits := [f"{size} x {card.name}" for card in CARDS if (size := self.fewest(card, precision))]:
            return f"With these settings it would fit on any of: {', '.join(fits)}."
        return f"With these settings it fits on no host of up to {MAX_LINKED} GPUs that the planner knows."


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
