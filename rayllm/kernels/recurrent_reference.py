"""A recurrent layer in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rayllm.kernels.interface import AttentionMetadata, RecurrentInputs, RecurrentWeights
from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.protocol.step import READ_ONLY, StateRole

_CHUNK = 64  # tokens that are computed together, by matrix products


class ReferenceRecurrence:
    def __init__(self, heads: RecurrentHeads, weights: RecurrentWeights, eps: float, pages: Tensor) -> None:
        self.heads, self.weights, self.eps = heads, weights, eps
        self.pages = pages.view(torch.float32)

    def __call__(self, inputs: RecurrentInputs, batch: AttentionMetadata) -> Tensor:
        assert batch.states is not None
        heads, weights, states = self.heads, self.weights, batch.states
        used_pages = -(-heads.state_size // self.pages.shape[1])
        steps = functional.softplus(inputs.dt.float() + weights.dt_bias).clamp(*heads.step_limits)
        decays, strengths = -weights.rates * steps, steps if inputs.beta is None else inputs.beta.float().sigmoid()
        out = torch.zeros_like(inputs.gate, dtype=torch.float32)
        spans = pairwise(batch.query_starts.tolist())
        for (first, last), end, row in zip(spans, batch.context_lens.tolist(), states.rows.tolist(), strict=True):
            if first == last:
                continue
            start, positions = end - last + first, states.positions[row].tolist()
            blocks = states.blocks[row, :, :used_pages].long()
            source = blocks[StateRole.SOURCE if positions[StateRole.SOURCE] == start else StateRole.WORKING]
            state = (
                self.pages.index_select(0, source) if start else self.pages.new_zeros(used_pages, *self.pages.shape[1:])
            )
            stops = [(StateRole.WORKING, last)]
            if start < positions[StateRole.CHECKPOINT] <= end:
                stops.insert(0, (StateRole.CHECKPOINT, first + positions[StateRole.CHECKPOINT] - start))
            for role, stop in stops:
                for begin in range(first, stop, _CHUNK):
                    part = slice(begin, min(begin + _CHUNK, stop))
                    out[part] = self._advance(state.view(-1), inputs.channels[part], decays[part], strengths[part])
                if positions[role] != READ_ONLY:
                    self.pages.index_copy_(0, blocks[role], state)
                first = stop
        return self._gated_norm(out, inputs.gate).to(inputs.gate.dtype)

    def _advance(self, state: Tensor, channels: Tensor, decays: Tensor, strengths: Tensor) -> Tensor:
        """Updates `state` in place. `decays`, which are logarithms, and `strengths` are `[tokens, values]`."""
        heads, weights = self.heads, self.weights
        matrices = state[: heads.matrices_size].view(heads.values, heads.value_size, heads.key_size)
        queries, keys, values = self._convolve(state[heads.matrices_size : heads.state_size], channels)
        totals = decays.T.cumsum(1)[:, :, None]  # [values, tokens, 1]
        kept, strengths = totals.exp(), strengths.T[:, :, None]
        between = (totals - totals.mT).exp().tril()  # what is left at each token of an earlier one's update
        if heads.kind == "delta":
            # Each update depends on those before it, which makes a triangular system.
            updates = strengths * (values - kept * (keys @ matrices.mT))
            if len(channels) > 1:
                overlaps = strengths * between * (keys @ keys.mT)
                updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
        else:
            updates = strengths * values
        out = kept * (queries @ matrices.mT) + (between * (queries @ keys.mT)) @ updates
        matrices.mul_(kept[:, -1:]).baddbmm_(updates.mT * between[:, -1:], keys)
        if weights.skips is not None:
            out += weights.skips[:, None, None] * values
        return out.transpose(0, 1).flatten(1)

    def _convolve(self, earlier: Tensor, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[values, tokens, size]`. `earlier` becomes the last inputs."""
        heads, weights, tokens = self.heads, self.weights, len(channels)
        seen = torch.cat([earlier.view(-1, heads.channels), channels.float()])
        earlier.copy_(seen[tokens:].flatten())
        mixed = weights.conv_bias.repeat(tokens, 1)
        for tap, weight in enumerate(weights.conv):
            mixed.addcmul_(seen[tap : tap + tokens], weight)
        mixed = functional.silu(mixed)
        shapes = [(heads.groups, heads.key_size)] * 2 + [(heads.values, heads.value_size)]
        queries, keys, values = (
            mixed.narrow(1, offset, count * size).view(tokens, count, size).transpose(0, 1)
            for offset, (count, size) in zip(heads.offsets, shapes, strict=True)
        )
        if heads.kind == "delta":
            queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
            queries = queries * heads.key_size**-0.5
        sharers = heads.values // heads.groups
        return queries.repeat_interleave(sharers, 0), keys.repeat_interleave(sharers, 0), values

    def _gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        gate, gate_last = functional.silu(gate.float()), self.heads.kind == "delta"
        y: Tensor = (x if gate_last else x * gate).unflatten(1, (-1, self.heads.norm_size))
        y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)).flatten(1) * self.weights.gains
        return y * gate if gate_last else y
