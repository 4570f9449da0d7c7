"""What must hold of all that a `Replica` has done. Each check yields a sentence for each fault that it finds."""

from itertools import zip_longest


def unmatched_collectives(replica):
    width = _width(replica)
    for index, rank in enumerate(replica.ranks):
        for (when, ours), (_, theirs) in zip(_traces(replica.ranks[index - index % width]), _traces(rank), strict=True):
            if ours.collectives != theirs.collectives:
                pair = next(pair for pair in zip_longest(ours.collectives, theirs.collectives) if pair[0] != pair[1])
                yield f"In {when}, rank 0 issued {pair[0]} where rank {index} issued {pair[1]}."


def unmatched_transfers(replica):
    for index, (sender, receiver) in enumerate(zip(replica.ranks, replica.ranks[_width(replica) :], strict=False)):
        for (when, ours), (_, theirs) in zip(_traces(sender), _traces(receiver), strict=True):
            sent, received = (
                [rest for own, *rest in each.transfers if own == kind]
                for each, kind in ((ours, "send"), (theirs, "recv"))
            )
            if sent != received or not sent:
                yield f"In {when}, rank {index} sent {sent}, but the next stage received {received}."


def _width(replica):
    return len(replica.ranks) // replica.config.pipeline_parallel_size


def late_compilations(replica):
    for index, rank in enumerate(replica.ranks):
        for step, trace in enumerate(rank.steps):
            for name, key in trace.compiled:
                yield f"In step {step}, rank {index} compiled {name} for {key}."


def illegal_grids(replica):
    for index, rank in enumerate(replica.ranks):
        for when, trace in _traces(rank):
            for name, grid in trace.bad_grids:
                yield f"In {when}, rank {index} launched {name} on the grid {grid}."


def excess_memory(replica):
    allowed = replica.config.gpu_memory_utilization * (replica.card.memory_mib << 20)
    for index, rank in enumerate(replica.ranks):
        for when, trace in _traces(rank):
            if (excess := trace.peak_bytes - allowed) > 0:
                yield f"In {when}, rank {index} took {excess / 2**20:.2f} MiB more than `gpu_memory_utilization`."
        for step, trace in enumerate(rank.steps if rank.profiled_bytes else ()):
            if (excess := trace.peak_bytes - rank.profiled_bytes) > 0:
                yield f"In step {step}, rank {index} took {excess / 2**20:.2f} MiB more than the profile measured."


CHECKS = unmatched_collectives, unmatched_transfers, late_compilations, illegal_grids, excess_memory


def _traces(rank):
    return [("start-up", rank.start_up), *((f"step {step}", trace) for step, trace in enumerate(rank.steps))]
