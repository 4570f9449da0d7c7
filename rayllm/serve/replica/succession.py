"""Whether a stopping replica's streams should move now, or finish where they are."""

from collections.abc import Sequence

from rayllm.protocol.health import EngineStatus, State


def can_take_over(others: Sequence[EngineStatus], own: EngineStatus) -> bool:
    """Any ready replica may be given a stream, so each must be able to pull its blocks and to serve it."""
    ready = [each for each in others if each.state is State.READY]

    def suits(other: EngineStatus) -> bool:
        longer = other.limits and own.limits and other.limits.max_model_len >= own.limits.max_model_len
        return bool(longer and other.kv_address and other.kv_format == own.kv_format)

    room = sum((1 - each.kv_cache_usage) * each.prefix_cache_tokens for each in ready if not each.waiting)
    return bool(own.kv_address) and all(map(suits, ready)) and room > own.kv_cache_usage * own.prefix_cache_tokens
