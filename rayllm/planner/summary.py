"""A plan as JSON, for programs. docs/planning.md lists the keys."""

import json
import math
from dataclasses import asdict

from rayllm.planner.footprint import Footprint
from rayllm.planner.plan import Option, Plan
from rayllm.planner.traffic import Forecast, Service, Workload
from rayllm.worker.memory import swap_bytes


def as_json(plan: Plan) -> str:
    parameters, active = plan.parameters()
    summary = {
        "model": plan.chosen.config.model,
        "parameters": parameters,
        "active_parameters": active,
        "gpu": plan.card and plan.card.name,
        "gpus": plan.gpus,
        "workload": {name: value for name, value in asdict(plan.workload).items() if name != "prefilled"},
        "reasons": list(plan.reasons),
        "settings": plan.settings(),
        **_option(plan.chosen, plan.workload),
        "alternatives": [_option(option, plan.workload) for option in plan.options if option is not plan.chosen],
    }
    return json.dumps(summary, indent=2, allow_nan=False)


def _option(option: Option, workload: Workload) -> dict[str, object]:
    config = option.config
    return {
        "tensor_parallel_size": config.tensor_parallel_size,
        "pipeline_parallel_size": config.pipeline_parallel_size,
        "enable_expert_parallel": config.enable_expert_parallel,
        "num_replicas": config.num_replicas,
        "num_prefill_replicas": option.prefill_replicas,
        "weight_format": option.precision.weight_format,
        "kv_cache_format": option.precision.cache_format,
        "problem": option.problem or None,
        "max_running_requests": option.max_running(workload),
        "memory": option.footprint and _memory(option, option.footprint, workload),
        "speed": option.forecast and _speed(option.forecast, config.num_replicas, workload),
    }


def _memory(option: Option, memory: Footprint, workload: Workload) -> dict[str, object]:
    return {
        "total_bytes": memory.total_bytes,
        "weight_bytes": memory.weight_bytes,
        "working_bytes": memory.working_bytes,
        "kv_cache_bytes": memory.cache_bytes,
        "kv_cache_tokens": memory.cache.pool.tokens,
        "request_bytes": memory.cache.pool.blocks_for(workload.length) * memory.block_bytes,
        "swap_bytes": swap_bytes(option.config) * option.config.world_size,
        "max_model_len": memory.cache.max_model_len,
    }


def _speed(forecast: Forecast, replicas: int, workload: Workload) -> dict[str, object]:
    def latencies(service: Service) -> dict[str, float | None]:
        return {
            "first_token_s": service.first_token_s if service.first_token_s < math.inf else None,
            "between_tokens_s": service.between_tokens_s if workload.output_len > 1 else None,
            "speculation_speedup": service.speculation_speedup,
        }

    def loaded(service: Service) -> dict[str, float | None]:
        rate = replicas * service.requests_per_s
        return latencies(service) | {
            "requests_per_s": rate,
            "prompt_tokens_per_s": rate * workload.input_len,
            "output_tokens_per_s": rate * workload.output_len,
            "running_requests": replicas * service.running,
        }

    return {
        "alone": latencies(forecast.alone),
        "target": forecast.target and loaded(forecast.target),
        "sustained": loaded(forecast.sustained),
        "limit": loaded(forecast.limit),
        "bottleneck": forecast.bottleneck,
    }
