"""What a sampler is given, and the sampler in plain torch: the oracle in tests, and the fallback.

A sampler holds no state. It takes the token whose logit plus Gumbel noise is highest, and the noise is a hash of
(seed, draw, position, token id), so a sequence gets the same tokens wherever and whenever it is computed.

The order is vLLM's: mask, bias, repetition penalty, frequency and presence penalties, temperature, min_p, top_k,
top_p. Tokens with equal logits pass or fail a filter together.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NOT_FINITE = -1  # in place of a token: the row's logits held a NaN or an infinity
RULED_OUT = -2  # in place of a token: none was allowed

LARGEST_LOGIT = 1e38  # penalties saturate here, so that differences of logits stay finite in float32
BELOW_ONE = 1 - 2.0**-24
SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MIXERS = (0x7FEB352D, 0x846CA68B)  # the multipliers of the lowbias32 hash

SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("draw", np.uint64),
        ("prompt_len", np.int32),
        ("min_len", np.int32),  # only below this length do a row's last `stop_biases` apply
        ("stop_biases", np.int32),
        ("top_k", np.int32),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
    ]
)


class Draws(NamedTuple):
    """How to draw one token from each of `n` rows of logits. All but the two tensors is on the host."""

    settings: NDArray[np.void]  # [n] SETTINGS
    lengths: Tensor  # [n] int32: tokens so far, which is the new token's position
    rows: NDArray[np.int32]  # [n] where in `history` those tokens are
    history: Tensor  # [any, any] int32
    bias_starts: NDArray[np.int32]  # [n + 1] row i owns biases bias_starts[i]:bias_starts[i + 1]
    bias_ids: NDArray[np.int32]
    bias_values: NDArray[np.float32]  # -inf rules a token out
    mask_indices: NDArray[np.int32]  # [n] which of `masks` applies, or -1
    masks: NDArray[np.uint8]  # [any, bytes] bit t % 8 of byte t // 8 allows token t


class Scores(NamedTuple):
    """The model's own distribution at `n` positions."""

    logprobs: Tensor  # [n] float32; NaN where the logits were not finite
    ranks: Tensor  # [n] int32: one more than the number of likelier tokens
    top_ids: Tensor  # [n, top] int32
    top_logprobs: Tensor  # [n, top] float32


def noise_keys(settings: NDArray[np.void], *positions: NDArray[np.int32]) -> NDArray[np.uint32]:
    """[n, 2]: (seed, draw, position) hashed to 64 bits, by a round of SplitMix64 for each. A device may do the last."""
    key = np.zeros(len(settings), np.uint64)
    for part in (settings["seed"], settings["draw"], *(each.astype(np.uint64) for each in positions)):
        key = (key ^ part) + np.uint64(SPLITMIX[0])
        key = (key ^ (key >> np.uint64(30))) * np.uint64(SPLITMIX[1])
        key = (key ^ (key >> np.uint64(27))) * np.uint64(SPLITMIX[2])
        key ^= key >> np.uint64(31)
    return key.view(np.uint32).reshape(-1, 2)


@dataclass(frozen=True, slots=True)
class Sampler:
    """Logits are contiguous [n, vocab] float32 and are left as they are. Padded ids are never drawn or listed."""

    real_tokens: int  # ids from here on are padding

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """[n] int32 tokens on the logits' device; NOT_FINITE or RULED_OUT where there is none."""
        x = logits[:, : self.real_tokens].clone()
        lengths = draws.lengths.cpu().numpy()
        _mask_and_bias(x, draws, lengths)
        _penalise(x, draws, lengths)
        best, tokens = x.max(dim=1)
        (drawn,) = np.nonzero(draws.settings["temperature"])
        if len(drawn):
            index = _upload(drawn, x)
            scaled = _filter(x[index] - best[index, None], draws.settings[drawn])
            noise = _gumbel(_upload(noise_keys(draws.settings, lengths)[drawn].astype(np.int64), x), x)
            tokens[index] = scaled.add_(noise).argmax(dim=1)
        tokens.masked_fill_(best == -torch.inf, RULED_OUT)
        return tokens.masked_fill_(~logits.isfinite().all(dim=1), NOT_FINITE).int()

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        index = tokens.long()[:, None]
        real, logprobs = logits[:, : self.real_tokens], logits.log_softmax(dim=1)
        chosen = logprobs.gather(1, index)[:, 0].masked_fill_(~logits.isfinite().all(dim=1), torch.nan)
        ranks = (real > logits.gather(1, index)).sum(dim=1) + 1
        top_ids = real.topk(min(top, self.real_tokens), dim=1).indices
        return Scores(chosen, ranks.int(), top_ids.int(), logprobs.gather(1, top_ids))


def _upload(values: NDArray[np.generic], beside: Tensor) -> Tensor:
    return torch.from_numpy(values.copy()).to(beside.device)


def _mask_and_bias(x: Tensor, draws: Draws, lengths: NDArray[np.int32]) -> None:
    (masked,) = np.nonzero(draws.mask_indices >= 0)
    if len(masked):
        packed = _upload(draws.masks[draws.mask_indices[masked]], x)
        bits = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=x.device)) & 1
        index = _upload(masked, x)
        x[index] = x[index].masked_fill_(bits.flatten(1)[:, : x.shape[1]] == 0, -torch.inf)
    owners = np.repeat(np.arange(len(x)), np.diff(draws.bias_starts))
    ends = draws.bias_starts[1:] - draws.settings["stop_biases"] * (lengths >= draws.settings["min_len"])
    real = (draws.bias_ids < x.shape[1]) & (np.arange(len(owners)) < ends[owners])
    if real.any():
        indices = _upload(owners[real], x), _upload(draws.bias_ids[real], x).long()
        x.index_put_(indices, _upload(draws.bias_values[real], x), accumulate=True)


def _penalise(x: Tensor, draws: Draws, lengths: NDArray[np.int32]) -> None:
    names = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    repetition, frequency, presence = (draws.settings[name] for name in names)
    (penalised,) = np.nonzero((repetition != 1) | (frequency != 0) | (presence != 0))
    if not len(penalised):
        return
    repeat, per_use, once, prompt_len, length = (
        _upload(values[penalised], x)[:, None]
        for values in (repetition, frequency, presence, draws.settings["prompt_len"], lengths)
    )
    width = x.shape[1]
    ids = draws.history[_upload(draws.rows[penalised], x), : lengths[penalised].max()].long()
    positions = torch.arange(ids.shape[1], device=x.device)
    present = (positions < length) & (ids < width)
    ids.clamp_(max=width - 1)
    seen = x.new_zeros(len(ids), width).scatter_add_(1, ids, present.float()) > 0
    uses = x.new_zeros(len(ids), width).scatter_add_(1, ids, (present & (positions >= prompt_len)).float())
    index = _upload(penalised, x)
    y = x[index]
    changed = torch.where(y > 0, y / repeat, y * repeat).clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)
    changed -= per_use * uses + once * (uses > 0)
    x[index] = torch.where(seen & (y > -torch.inf), changed, y)


def _filter(x: Tensor, settings: NDArray[np.void]) -> Tensor:
    """Apply the temperature and the filters to logits whose maximum is 0."""
    temperature, min_p, top_k, top_p = (
        _upload(settings[name], x)[:, None] for name in ("temperature", "min_p", "top_k", "top_p")
    )
    x /= temperature
    x.masked_fill_(x < min_p.log(), -torch.inf)
    if not (settings["top_k"].any() or (settings["top_p"] < 1).any()):
        return x
    ordered = x.sort(dim=1, descending=True).values
    last = x.shape[1] - 1
    cutoff = ordered.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp_(max=last).long())
    mass = ordered.masked_fill(ordered < cutoff, -torch.inf).exp_().cumsum(dim=1, dtype=torch.float64)
    enough = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True).clamp_(max=last)
    cutoff = torch.where(top_p < 1, ordered.gather(1, enough).maximum(cutoff), cutoff)
    return x.masked_fill_(x < cutoff, -torch.inf)


def _gumbel(keys: Tensor, like: Tensor) -> Tensor:
    """[n, vocab] noise. Torch has no unsigned arithmetic, so 32-bit values are kept in int64."""
    hashed = torch.arange(like.shape[1], device=like.device)
    for key in keys.unbind(dim=1):
        hashed = hashed ^ key[:, None]
        for shift, multiplier in zip((16, 15), MIXERS, strict=True):
            hashed.bitwise_xor_(hashed >> shift).mul_(multiplier).bitwise_and_(0xFFFFFFFF)
        hashed ^= hashed >> 16
    # Large noise comes from uniforms near 0, where floats are dense, so unlikely tokens keep their true probability.
    uniform = hashed.float().add_(0.5).mul_(2.0**-32).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()
