"""Which heads, MLP columns and token ids each rank holds. Plain arithmetic, without torch."""

import math
from dataclasses import dataclass

_MLP_ALIGNMENT = 32  # kernels work on whole tiles


@dataclass(frozen=True, slots=True)
class Dim:
    """One dimension of a weight, and the indices along it that a rank holds."""

    size: int
    local: range

    def times(self, width: int) -> "Dim":
        return Dim(self.size * width, range(self.local.start * width, self.local.stop * width))


def replicated(size: int) -> Dim:
    return Dim(size, range(size))


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    ranks: int
    whole_experts: bool = False

    def split(self, size: int) -> Dim:
        """Ranks hold consecutive ranges, the longer ones first."""
        each, longer = divmod(size, self.ranks)
        start = self.rank * each + min(self.rank, longer)
        return Dim(size, range(start, start + each + (self.rank < longer)))

    def split_mlp(self, size: int) -> Dim:
        unit = math.gcd(size, _MLP_ALIGNMENT) if size >= self.ranks * _MLP_ALIGNMENT else 1
        return self.split(size // unit).times(unit)

    def split_heads(self, query_heads: int, kv_heads: int) -> tuple[Dim, Dim]:
        """A rank holds whole KV-head groups. With more ranks than groups, several share one and copy its KV head."""
        group = query_heads // kv_heads
        if self.ranks <= kv_heads:
            return self.split(kv_heads).times(group), self.split(kv_heads)
        sharers = [Shard(kv, kv_heads).split(self.ranks).local for kv in range(kv_heads)]
        kv = next(kv for kv, ranks in enumerate(sharers) if self.rank in ranks)
        own = Shard(sharers[kv].index(self.rank), len(sharers[kv])).split(group).local
        return Dim(query_heads, range(kv * group, query_heads)[own.start : own.stop]), Dim(kv_heads, range(kv, kv + 1))
