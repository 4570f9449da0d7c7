"""Which layers each stage of a pipeline owns. Plain arithmetic, without torch."""

from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.layout import Layout

_HEAD_SHARE = 0.5  # of its size: the head computes every decoding token, but only one of a prompt


def with_stages(config: ModelConfig, model: Architecture) -> Architecture:
    """Raises ConfigError if the model cannot be cut into that many."""
    if (count := config.pipeline_parallel_size) == 1:
        return model
    if model.pooling or model.load:
        kind = "embeds or scores" if model.pooling else "runs on the transformers back end"
        raise ConfigError(f"`pipeline_parallel_size` is {count}, but {config.model!r} {kind}, and so has one stage.")
    whole = Layout(model, model.shards(1)[0])
    if not (sizes := config.pp_layer_partition or _balanced(whole, count)):
        raise ConfigError(
            f"`pipeline_parallel_size` is {count}, but the {model.num_layers} layers of {config.model!r} cannot be cut "
            "into that many stages. Lower it."
        )
    if sum(sizes) != model.num_layers:
        raise ConfigError(f"`pp_layer_partition` has {sum(sizes)} layers, but {config.model!r} has {model.num_layers}.")
    for first, end in pairwise(accumulate(sizes, initial=0)):
        if not _can_stand_alone(whole, first, end):
            raise ConfigError(
                f"In `pp_layer_partition`, layers {first} to {end - 1} cannot be a stage: they keep nothing of a "
                "sequence, or the first needs more of the layer before it than its output. Move that cut."
            )
    return replace(model, stage_layers=sizes)


def _can_stand_alone(whole: Layout, first: int, end: int) -> bool:
    return not whole.mixers[first].follows and any(mixer.cache for mixer in whole.mixers[first:end])


def _balanced(whole: Layout, count: int) -> tuple[int, ...]:
    """The cuts that leave the largest stage smallest, by its weights. Empty if there are none."""
    sizes = [float(sum(each.spec.copies * each.num_parameters for each in layer.values())) for layer in whole.layers]
    sizes[-1] += _HEAD_SHARE * whole.outer["head"].num_parameters
    before = list(accumulate(sizes, initial=0.0))

    @cache
    def best(first: int, stages: int) -> tuple[float, tuple[int, ...]] | None:
        """The sum of the stages' sizes to a high power, which the largest rules and the others break ties in."""
        if not stages or first == len(sizes):
            return (0.0, ()) if (first, stages) == (len(sizes), 0) else None
        options = [
            (((before[end] - before[first]) / before[-1]) ** 8 + rest[0], (end - first, *rest[1]))
            for end in range(first + 1, len(sizes) + 1)
            if _can_stand_alone(whole, first, end) and (rest := best(end, stages - 1))
        ]
        return min(options, default=None)

    return found[1] if (found := best(0, count)) else ()
