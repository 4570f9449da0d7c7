"""The `args` of a Ray Serve LLM application, as rayllm's own. docs/from-vllm.md says what becomes of each key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rayllm.config import Autoscaling, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve.launch.config_file import read_config
from rayllm.vllm_flags.translation import instead, translate

_ACCELERATOR_LABEL = "ray.io/accelerator-type"
_OTHER_MAKERS = ("TPU", "AMD", "Intel", "aws", "Ascend")
_MOST_IF_AUTO = 100  # Serve's `max_replicas` for `num_replicas: auto`

_HARMLESS_OPTIONS = {
    "name": "rayllm names its deployments itself.",
    "max_ongoing_requests": "rayllm admits requests itself. See `max_num_seqs` and `max_queued_requests`.",
    "request_router_config": "rayllm routes by cached prefix and load.",
    "logging_config": "See `log_format`.",
    "user_config": "Nothing reads it.",
    **dict.fromkeys(
        ("health_check_period_s", "health_check_timeout_s", "graceful_shutdown_wait_loop_s"),
        "rayllm watches and drains its replicas itself.",
    ),
}
_HARMLESS_SCALING = (
    *("target_ongoing_requests", "target_num_ongoing_requests_per_replica", "metrics_interval_s", "look_back_period_s"),
    *("upscaling_factor", "downscaling_factor", "aggregation_function"),
    *("smoothing_factor", "upscale_smoothing_factor", "downscale_smoothing_factor"),
)
_NO_PLUGINS = "rayllm runs only its own classes."
_ONE_ENTRY = "Put the model in `llm_configs`, with rayllm's `prefill_config` in its `engine_kwargs`."
_SOURCES = "Give a hub name, a folder, or an s3:// or gs:// URL, alone or as `bucket_uri`."
_REFUSED = {
    "lora_config": "Set `enable_lora` and `lora_modules` or `allowed_lora_path` in `engine_kwargs`.",
    "prefill_config": _ONE_ENTRY,
    "decode_config": _ONE_ENTRY,
    "server_cls": _NO_PLUGINS,
    "callback_config": _NO_PLUGINS,
    "ingress_cls_config": _NO_PLUGINS,
    "policy": "rayllm scales on queued work and KV use.",
    "resources": "Choose nodes with `label_selector` or `accelerator_type`.",
}


def read_args(args: object) -> tuple[ServiceConfig, list[str]]:
    """From rayllm's own `args` or Ray Serve LLM's. The notes name the keys that have no effect."""
    if not isinstance(args, Mapping) or not args.keys() & {"llm_configs", "prefill_config", "decode_config"}:
        return ServiceConfig.parse(args), []
    reader = _Reader()
    return ServiceConfig.parse(reader.service(args)), reader.notes


@dataclass(slots=True)
class _Section:
    """Keys are taken out as they are read, so that whatever is left can be refused."""

    path: str
    left: dict[str, Any]
    notes: list[str]

    def take(self, key: str, default: Any = None) -> Any:
        value = self.left.pop(key, None)
        return default if value is None else value

    def child(self, key: str, value: object = None) -> "_Section":
        if not isinstance(value := self.take(key, {}) if value is None else value, Mapping):
            self.refuse(key, "It must be `key: value` pairs.")
        return _Section(f"{self.path}{key}.", dict(value), self.notes)

    def ignore(self, key: str, reason: str) -> None:
        if self.take(key) is not None:
            self.notes.append(f"No effect from `{self.path}{key}`. {reason}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise ConfigError(f"rayllm cannot honour `{self.path}{key}`. {reason}")

    def close(self, reason: str = "rayllm has no such key. Check its spelling, or remove it.") -> None:
        for key, value in self.left.items():
            if value not in (None, {}, []):
                self.refuse(key, _REFUSED.get(key, reason))


@dataclass(slots=True)
class _Reader:
    notes: list[str] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)  # the service's settings, which models' keys add to
    env_vars: dict[str, str] = field(default_factory=dict)

    def service(self, args: Mapping[str, Any]) -> dict[str, Any]:
        top = _Section("", dict(args), self.notes)
        own = {key: top.take(key) for key in args if str(key).replace("-", "_") in ServiceConfig.__dataclass_fields__}
        entries = top.take("llm_configs")
        ingress = self._deployment(top.child("ingress_deployment_config"))
        top.close()
        if not isinstance(entries, list) or not entries:
            top.refuse("llm_configs", "It must be a list with at least one entry.")
        if "models" in own:
            top.refuse("models", "List every model in `llm_configs`, or every one in `models`.")
        self._variables(_Section("", {"env_vars": own.pop("env_vars", None)}, self.notes))
        models = [
            self._model(
                top.child(f"llm_configs[{index}]", read_config(entry) if isinstance(entry, str) else entry or {})
            )
            for index, entry in enumerate(entries)
        ]
        self._ingress(ingress)
        return {**self.shared, **own, "models": models, "env_vars": self.env_vars}

    def _ingress(self, options: dict[str, Any]) -> None:
        if scaling := options.get("autoscaling_config"):
            # /health needs an ingress, so it cannot scale to zero.
            counts = {key: scaling[key] or 1 for key in ("min_replicas", "initial_replicas") if key in scaling}
            self.shared.pop("num_ingress_replicas", None)
            self.shared["ingress_autoscaling_config"] = scaling | counts
        if "num_replicas" in options:
            self.shared["num_ingress_replicas"] = options["num_replicas"]
        if "label_selector" in options:
            self.shared["ingress_label_selector"] = options["label_selector"]
        for key in sorted(options.keys() & {"max_queued_requests", "max_surge_percent"}):
            self.notes.append(f"No effect from `ingress_deployment_config.{key}`. It is a setting of each model.")

    def _model(self, entry: _Section) -> dict[str, Any]:
        model = self._source(entry.child("model_loading_config"))
        model |= self._deployment(entry.child("deployment_config"))
        self._hardware(entry, model)
        self._engine(entry, model)
        self._bundles(entry.child("placement_group_config"), model)
        self._variables(entry.child("runtime_env"))
        if str(entry.take("llm_engine", "vLLM")) != "vLLM":
            entry.refuse("llm_engine", "Only vLLM's `engine_kwargs` are understood.")
        entry.ignore("log_engine_metrics", "Metrics are always on.")
        experimental = entry.child("experimental_configs")
        experimental.ignore("stream_batching_interval_ms", "Tokens are batched only under load.")
        self._at_least("num_ingress_replicas", experimental)
        experimental.close()
        entry.close()
        return model

    def _source(self, loading: _Section) -> dict[str, Any]:
        if (name := loading.take("model_id")) is None:
            raise ConfigError(f"`{loading.path}model_id` is missing. It is the name that clients use.")
        source = loading.take("model_source", name)
        if isinstance(source, Mapping) and {key for key, value in source.items() if value} == {"bucket_uri"}:
            source = source["bucket_uri"]
        if isinstance(source, Mapping) or ("://" in str(source) and not str(source).startswith(("s3://", "gs://"))):
            loading.refuse("model_source", _SOURCES)
        model = {"model": source, "served_model_name": name, "tokenizer": loading.take("tokenizer_source")}
        loading.close()
        return model

    def _deployment(self, deployment: _Section) -> dict[str, Any]:
        options = {key: deployment.take(key) for key in ("num_replicas", "max_queued_requests", "max_surge_percent")}
        if options["max_queued_requests"] == -1:
            options["max_queued_requests"] = None
            self.notes.append(f"No effect from `{deployment.path}max_queued_requests`. The queue is always bounded.")
        scaling = deployment.child("autoscaling_config")
        if scaling.left or options["num_replicas"] == "auto":
            most = _MOST_IF_AUTO if options["num_replicas"] == "auto" else scaling.left.get("min_replicas") or 1
            known = {key: scaling.take(key) for key in Autoscaling.__dataclass_fields__}
            given = {key: value for key, value in known.items() if value is not None}
            options["autoscaling_config"] = {"max_replicas": most} | given
            if options["num_replicas"] == "auto":
                options["num_replicas"] = None
        for key in _HARMLESS_SCALING:
            scaling.ignore(key, _REFUSED["policy"])
        scaling.close()

        actor = deployment.child("ray_actor_options")
        options["label_selector"] = actor.take("label_selector")
        self._variables(actor.child("runtime_env"))
        for key in ("num_cpus", "num_gpus", "memory"):
            actor.ignore(key, "A worker takes one GPU, and nothing else is reserved.")
        actor.close()

        self._at_least("graceful_shutdown_timeout_s", deployment, "shutdown_timeout_s")
        for key, reason in _HARMLESS_OPTIONS.items():
            deployment.ignore(key, reason)
        deployment.close()
        return {key: value for key, value in options.items() if value is not None}

    def _hardware(self, entry: _Section, model: dict[str, Any]) -> None:
        """As in Ray Serve LLM, a model waits for GPUs unless it asks for a CPU."""
        accelerator = entry.child("accelerator_config")
        if (kind := accelerator.take("kind")) not in (None, "gpu", "cpu"):
            accelerator.refuse("kind", f"It is {kind!r}, but rayllm runs on NVIDIA's GPUs and on CPUs.")
        accelerator.close()
        if kind:
            model["device"] = kind
        if card := entry.take("accelerator_type"):
            if str(card).startswith(_OTHER_MAKERS) or kind == "cpu":
                entry.refuse("accelerator_type", f"It is {card!r}, but only NVIDIA's GPUs can be asked for.")
            labels = entry.child("label_selector", model.get("label_selector", {})).left
            model |= {
                "device": "gpu",
                "label_selector": labels | {_ACCELERATOR_LABEL: "A10G" if card == "A10" else card},
            }

    def _engine(self, entry: _Section, model: dict[str, Any]) -> None:
        kwargs = entry.child("engine_kwargs")
        kwargs.ignore("device_ids", "Ray chooses the GPUs.")
        if "api_key" in kwargs.left:
            kwargs.refuse("api_key", str(instead("api_key")))
        translation = translate(kwargs.left, lambda name: f"`{kwargs.path}{name}`")
        self.notes += translation.notes
        self._variables(_Section(kwargs.path, {"env_vars": translation.environment}, self.notes))
        settings = translation.settings
        if name := settings.pop("served_model_name", None):
            settings["served_model_aliases"] = [name, *settings.get("served_model_aliases", ())]
        if "data_parallel_size" in translation.given and model.keys() & {"num_replicas", "autoscaling_config"}:
            self._multiply(kwargs, model, settings.pop("num_replicas"))
        for key, value in settings.items():
            holder = self.shared if key in ServiceConfig.__dataclass_fields__ else model
            if holder.get(key) not in (None, value):
                kwargs.refuse(key, f"Another key sets it to {holder[key]!r}. Remove one.")
            holder[key] = value

    @staticmethod
    def _multiply(kwargs: _Section, model: dict[str, Any], copies: object) -> None:
        """Each of Ray Serve LLM's replicas would hold this many copies of the model."""
        counts = model.get("autoscaling_config", model)
        for key in counts.keys() & {"num_replicas", "min_replicas", "initial_replicas", "max_replicas"}:
            if not (str(copies).isdecimal() and str(counts[key]).isdecimal()):
                kwargs.refuse("data_parallel_size", f"It and `{key}` must be whole numbers.")
            counts[key] = int(counts[key]) * int(str(copies))

    def _bundles(self, placement: _Section, model: dict[str, Any]) -> None:
        each = placement.take("bundle_per_worker")
        listed = [each] if each else placement.take("bundles", [])
        if not isinstance(listed, list):
            placement.refuse("bundles", "It must be a list.")
        gpus = []
        for bundle in (placement.child("bundle_per_worker" if each else "bundles", one or {}) for one in listed):
            gpus.append(count := bundle.take("GPU", 0))
            if not isinstance(count, int | float) or count % 1:
                bundle.refuse("GPU", f"It is {count!r}, but each worker takes a whole GPU.")
            bundle.take("CPU")
            bundle.close(_REFUSED["resources"])
        model.setdefault("device", "cpu" if gpus and not any(gpus) else "gpu")
        if placement.left.get("strategy") == "STRICT_SPREAD":
            placement.take("strategy")
            nodes = (
                model.get("pipeline_parallel_size", 1) * model.get("tensor_parallel_size", 1)
                if each or not gpus
                else sum(map(bool, gpus)) or len(gpus)
            )
            model.setdefault("nnodes", nodes)
        placement.ignore("strategy", "A replica's workers share a node, unless `engine_kwargs` has `nnodes`.")
        placement.close()

    def _variables(self, runtime_env: _Section) -> None:
        """The ingress needs a model's variables too, such as its HF_TOKEN, so all models share them."""
        variables = runtime_env.child("env_vars")
        for name, value in variables.left.items():
            if str(name).startswith(("VLLM_", "RAY_SERVE_LLM_")):
                self.notes.append(f"No effect from `{variables.path}{name}`. rayllm does not read it.")
            elif self.env_vars.setdefault(name, str(value)) != str(value):
                variables.refuse(name, "Another entry gives it another value, and all models share one environment.")
        runtime_env.close("Move it to the application's `runtime_env`.")

    def _at_least(self, key: str, section: _Section, setting: str | None = None) -> None:
        """For a key that each model has, and that rayllm has once. The largest counts."""
        if (value := section.take(key)) is not None:
            if not isinstance(value, int | float):
                section.refuse(key, f"It must be a number, but is {value!r}.")
            self.shared[setting or key] = max(value, self.shared.get(setting or key, value))
