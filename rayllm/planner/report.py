"""A plan, laid out for a terminal of 80 columns."""

import math
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from rayllm.planner import cards
from rayllm.planner.footprint import Footprint, Precision
from rayllm.planner.plan import Plan
from rayllm.planner.traffic import SUSTAINED_LOAD, Bottleneck, Forecast
from rayllm.worker.memory import step_tokens

_BOTTLENECKS: dict[Bottleneck, tuple[str, str]] = {
    "prefill": (
        "prefill compute",
        "More GPUs, shorter prompts or shared prefixes would help. More KV would add little.",
    ),
    "decode": ("decoding", "More GPUs, kv_cache_dtype fp8 or shorter contexts would help."),
    "blocks": ("KV memory", "A wider replica, kv_cache_dtype fp8 or a higher gpu_memory_utilization would help."),
    "rows": ("max_num_seqs", "Raising it would help: the KV cache has room for more."),
    "step tokens": ("max_num_batched_tokens", "Raising it would help."),
    "step time": ("max_step_time_s", "Raising it would help, and lengthen the pauses between tokens."),
}


def render(plan: Plan) -> RenderableType:
    return Group(*_sections(plan))


def _sections(plan: Plan) -> Iterator[RenderableType]:
    config, memory, forecast = plan.chosen.config, plan.chosen.footprint, plan.chosen.forecast
    assert memory is not None
    where = f"{plan.gpus} x {plan.card.name}" if plan.card else "this machine's CPU"
    yield Text(f"{config.model} on {where}", "bold")
    (parameters, active), workload = plan.parameters(), plan.workload
    size = f"{_count(parameters)} parameters" + (active < parameters) * f", {_count(active)} active"
    yield Text(f"{size}; requests of {workload.input_len:,} tokens in, {workload.output_len:,} out")
    idle = plan.gpus - plan.chosen.gpus
    layout = f"tensor_parallel_size {config.tensor_parallel_size}, num_replicas {config.num_replicas}"
    layout += (config.pipeline_parallel_size > 1) * f", pipeline_parallel_size {config.pipeline_parallel_size}"
    layout += config.enable_expert_parallel * ", enable_expert_parallel"
    layout += bool(prefills := plan.chosen.prefill_replicas) * f", and {prefills} more for prefill"
    yield Text(layout + (f", which leaves {idle} idle" if idle > 0 else ""))
    notices = [Text(notice, "yellow") for notice in memory.cache.notices]
    yield from _section("Memory of each GPU" if plan.card else "Memory", _memory(plan, memory), *notices)
    if plan.card is None or forecast is None:
        note = "This is the cache that the engine would make now. For speeds, which need a GPU's figures, pass --gpu."
        yield from _section("Assumptions", Text(note))
        return
    yield from _section("Speed, estimated", _speed(plan, forecast))
    name, advice = _BOTTLENECKS[forecast.bottleneck]
    prefill, decode = forecast.prefill_share, forecast.decode_share
    shares = (
        f"At the limit {prefill:.0%} of the time goes to prompts, {decode:.0%} to decoding, "
        f"and {max(0, 1 - prefill - decode):.0%} to reading the weights and starting each step. "
    )
    yield from _section(f"Bottleneck: {name}", Text(shares + advice))
    if plan.reasons:
        yield from _section("Why this layout", *map(Text, plan.reasons))
    legend = Text("> this plan    fp8 takes --quantization fp8 or --kv-cache-dtype fp8", "dim")
    yield from _section("Alternatives, each at its sustained rate", _alternatives(plan), legend)
    yield from _section("Assumptions", _assumptions(plan, plan.card))


def _section(title: str, *parts: RenderableType) -> Iterator[RenderableType]:
    yield Text(f"\n{title}", "bold")
    yield from (Padding(part, (0, 0, 0, 2), expand=False) for part in parts)


def _table(*columns: Column) -> Table:
    headed = any(column.header for column in columns)
    return Table(*columns, box=None, pad_edge=False, show_header=headed, header_style="dim")


def _memory(plan: Plan, memory: Footprint) -> Table:
    table, precision = _table(Column(), Column(justify="right"), Column()), plan.chosen.precision
    table.add_row("Weights", _bytes(memory.weight_bytes), precision.weight_format)
    pool = memory.cache.pool
    cache = f"{precision.cache_format}; {pool.tokens:,} tokens" + any(pool.windows) * " (more past the window)"
    if pool.state_blocks:
        cache += f", less {_bytes(pool.state_blocks * memory.block_bytes)} of recurrent state for each request"
    table.add_row("KV cache", _bytes(memory.cache_bytes), cache + (" for each replica" if plan.card else ""))
    if plan.card:
        table.add_row("Working", _bytes(memory.working_bytes), "activations, CUDA and NCCL; an estimate")
    unused = max(0, memory.total_bytes - memory.weight_bytes - memory.cache_bytes - memory.working_bytes)
    table.add_row("Left over", _bytes(unused), f"of {_bytes(memory.total_bytes)}" + ("" if plan.card else " available"))
    by_rows = plan.workload.room(pool, memory.chunk) > plan.chosen.config.max_num_seqs
    running = plan.chosen.max_running(plan.workload)
    table.add_row("Room for", f"{running:,}", "requests at once" + by_rows * ", by max_num_seqs")
    return table


def _speed(plan: Plan, forecast: Forecast) -> Table:
    sustained = f"sustained ({SUSTAINED_LOAD:.0%})"
    columns = {"target": forecast.target, sustained: forecast.sustained, "at the limit": forecast.limit}
    headers, loaded = [name for name, each in columns.items() if each], [each for each in columns.values() if each]
    table = _table(Column(), *(Column(header, justify="right", min_width=12) for header in ("alone", *headers)))
    replicas, workload = plan.chosen.config.num_replicas, plan.workload

    def row(name: str, alone: str, planned: str, *higher: str) -> None:
        table.add_row(name, alone, Text(planned, "bold"), *higher)

    for name, each in ("Requests", 1), ("Prompt tokens", workload.input_len), ("Output tokens", workload.output_len):
        row(f"{name}/s", "", *(_number(replicas * each * service.requests_per_s) for service in loaded))
    row("Requests running", "1", *(f"{max(1, replicas * service.running):,.0f}" for service in loaded))
    row("First token", *(_seconds(service.first_token_s) for service in (forecast.alone, *loaded)))
    if workload.output_len > 1:
        row("Between tokens", *(_seconds(service.between_tokens_s) for service in (forecast.alone, *loaded)))
    if workload.output_len > 1 and forecast.alone.speculation_speedup:
        times_s = (each.between_tokens_s / (each.speculation_speedup or 1) for each in (forecast.alone, *loaded))
        row("  with drafts", *map(_seconds, times_s))
    return table


def _alternatives(plan: Plan) -> Table:
    numbers = ("TP x\nreplicas", "room\nfor", "requests\n/s", "prompt\ntokens/s", "first\ntoken", "between\ntokens")
    columns = (Column(header, justify="right", no_wrap=True) for header in numbers)
    table = _table(Column(), Column("weights\n/ KV", no_wrap=True), *columns)
    for option in plan.options:
        config, chosen = option.config, option is plan.chosen
        cells = ["no room"]
        if option.forecast:
            service, rate = option.forecast.sustained, option.sustained_per_s
            cells = [f"{option.max_running(plan.workload):,}", _number(rate), _number(rate * plan.workload.input_len)]
            cells.append(_seconds(service.first_token_s))
            cells.append(_seconds(service.between_tokens_s) if plan.workload.output_len > 1 else "")
        table.add_row(
            ">" if chosen else "",
            _precision(option.precision),
            f"{config.tensor_parallel_size} x "
            + bool(option.prefill_replicas) * f"{option.prefill_replicas}p+"
            + str(config.num_replicas),
            *cells,
            style="bold" if chosen else "" if option.forecast else "dim",
        )
    return table


def _assumptions(plan: Plan, card: cards.Card) -> Table:
    config, link = plan.chosen.config, card.link
    cache = (
        "The KV cache is exact, as kv_cache_memory_bytes sets it."
        if config.kv_cache_memory_bytes
        else "The engine measures its working memory, so its KV cache will differ."
    )
    shared = f"their first {plan.workload.cached_len:,} tokens" if plan.workload.cached_len else "no prefix"
    table = Table.grid(padding=(0, 1))
    for line in (
        "No estimate has been checked against rayllm on a GPU.",
        f"{card.name}: {card.flops / 1e12:,.0f} TFLOPS, of which matrix products reach {cards.MATRIX_EFFICIENCY:.0%} "
        f"and attention {cards.ATTENTION_EFFICIENCY:.0%}; memory at {cards.MEMORY_EFFICIENCY:.0%} of "
        f"{card.memory_bytes_per_s / 1e9:,.0f} GB/s; {link.name} at {cards.LINK_EFFICIENCY:.0%} of "
        f"{link.bytes_per_s / 1e9:.0f} GB/s each way. None of these overlap, and the host keeps up.",
        f"Requests are alike, share {shared} and arrive at random. Times are means.",
        f"max_step_time_s {config.max_step_time_s:g}, "
        f"max_num_batched_tokens {step_tokens(config, plan.model, on_gpu=True)}, "
        f"max_num_seqs {config.max_num_seqs}, gpu_memory_utilization {config.gpu_memory_utilization:g}.",
        cache,
    ):
        table.add_row("-", line)
    if config.nnodes > 1 or config.prefill_config:
        table.add_row(
            "-", "Hidden states and KV blocks pass between hosts while other work goes on, and so cost nothing."
        )
    if plan.chosen.forecast and plan.chosen.forecast.alone.speculation_speedup:
        rate = f"{plan.workload.acceptance_rate:.0%}"
        table.add_row("-", f"{rate} of draft tokens are accepted (--acceptance-rate). The rates do not count on any.")
    return table


def _precision(precision: Precision) -> str:
    return " / ".join(name.removesuffix("-bit") for name in (precision.weight_format, precision.cache_format))


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"


def _number(value: float, digits: int = 3) -> str:
    """An estimate has no more than three digits to give."""
    value = float(f"{value:.{digits}g}")
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(value)))}f}"


def _seconds(value: float) -> str:
    if value == math.inf:
        return "queue grows"
    return f"{_number(value, 2)} s" if value >= 0.995 else f"{_number(1000 * value, 2)} ms"


def _bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
