"""The `rayllm` command."""

import contextlib
import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, cast

import typer
import yaml
from typer.core import TyperCommand

from rayllm.bench.command import bench
from rayllm.bench.flags import number
from rayllm.config import ModelConfig, ServiceConfig, count_flag
from rayllm.errors import ConfigError
from rayllm.serve.launch.spec import Spec
from rayllm.terminal import exit_on_error, plain_console
from rayllm.vllm_flags.command_line import dashed, read_line, split_secrets
from rayllm.vllm_flags.table import Arity
from rayllm.vllm_flags.translation import KEYS_VARIABLE, translate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_SECRETS_VARIABLE = "RAYLLM_SECRET_FLAGS"  # carries them from one start of the command to the next
_PLANNED = (  # the settings that change a plan
    "revision",
    "download_dir",
    "hf_overrides",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_step_time_s",
    "standby_workers",
    "enable_prefix_caching",
    "speculative_config",
    "swap_space",
    "pipeline_parallel_size",
    "pp_layer_partition",
    "enable_expert_parallel",
    "prefill_config",
)
_RATES = "from 0.001 to 1000000", lambda rate: 1e-3 <= rate <= 1e6
_CHECKED = ("device", "dtype", "kernels", "enforce_eager", "disable_custom_all_reduce", "progress_timeout_s")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("rayllm"))
        raise typer.Exit


@app.callback()
def _rayllm(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """An LLM server on Ray Serve."""


def serve(
    ctx: typer.Context,
    target: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or a Serve config (.yaml).")],
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port. Default: 8000.")] = None,
    dashboard: Annotated[bool, typer.Option(help="Start the Ray dashboard, on 127.0.0.1.")] = True,
    **flags: object,
) -> None:
    """Serve a model on this machine, until Ctrl-C.

    It also takes the flags of `vllm serve`, such as --api-key KEY, --config FILE and --model.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    with exit_on_error():
        is_file = target.lower().endswith((".yaml", ".yml"))
        spec = Spec.from_file(target, given) if is_file else Spec.from_flags(target, given)
        os.environ.update(spec.service.env_vars)
        os.environ.update(ctx.meta["environment"])  # Ray's processes inherit it, and no config shows it
        if not (spec.service.api_keys_file or os.environ.get(KEYS_VARIABLE)) and os.environ.get("VLLM_API_KEY"):
            os.environ.update(translate({"api_key": os.environ["VLLM_API_KEY"]}, lambda _: "VLLM_API_KEY").environment)
        # Ray reads these when it is imported. The first keeps this one-node cluster's own ports on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        if spec.service.log_format == "json":
            os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
        from rayllm.serve.launch.standalone import run

        run(spec.listening_on(host, port), dashboard, plain_console(stderr=True, soft_wrap=True))


def plan(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder. No weights are needed.")],
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="A card, such as H200. Default: this machine's CPU.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=100_000, metavar="N", help="How many. Default: the fewest that will do.")
    ] = None,
    tensor_parallel_size: Annotated[
        str | None, typer.Option("--tensor-parallel-size", "-tp", metavar="N", help="Default: the planner chooses.")
    ] = None,
    input_len: Annotated[str, typer.Option(metavar="N", help="Tokens in a typical prompt.")] = "512",
    output_len: Annotated[str, typer.Option(metavar="N", help="Tokens in a typical reply.")] = "256",
    shared_prefix: Annotated[
        str, typer.Option(metavar="SHARE", help="The share of a prompt, from 0 to 1, that all prompts begin with.")
    ] = "0",
    request_rate: Annotated[
        str | None, typer.Option(metavar="N", help="Requests a second to sustain. It sets the default of --gpus.")
    ] = None,
    acceptance_rate: Annotated[
        str, typer.Option(metavar="SHARE", help="With --speculative-config: the chance that a draft token is right.")
    ] = "0.7",
    json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as a Serve config.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --write replace a file.")] = False,
    host: Annotated[str | None, typer.Option(hidden=True)] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, hidden=True)] = None,
    dashboard: Annotated[bool, typer.Option(hidden=True)] = True,
    **flags: object,
) -> None:
    """Say what will fit and how fast it should run, without a GPU or the weights.

    It takes every flag of `rayllm serve`. Those not listed here change no estimate, but --write keeps them.
    """
    from rayllm.planner.cards import find_card  # here, so that other commands do not wait for numpy
    from rayllm.planner.plan import plan_cpu, plan_gpus
    from rayllm.planner.report import render
    from rayllm.planner.summary import as_json
    from rayllm.planner.traffic import Workload

    flags |= {"tensor_parallel_size": tensor_parallel_size}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = {"model": model} | {name: given[name] for name in (*_PLANNED, "tensor_parallel_size") if name in given}
    os.environ.update({name: text for name, text in ctx.meta["environment"].items() if name == "HF_TOKEN"})
    with exit_on_error():
        (config,) = Spec.from_flags(model, given).service.models  # what `serve` would refuse is refused here too
        workload = Workload(
            count_flag("--input-len", input_len),
            count_flag("--output-len", output_len),
            number("--shared-prefix", shared_prefix, "from 0 to 1", lambda share: 0 <= share <= 1),
            None if request_rate is None else number("--request-rate", request_rate, *_RATES),
            number("--acceptance-rate", acceptance_rate, "from 0 to 1", lambda share: 0 <= share <= 1),
        )
        if gpu is None and gpus:
            raise ConfigError("--gpus needs --gpu, to say which card, such as `--gpu H200`.")
        if gpu and not gpus and "num_replicas" in given:
            gpus, settings["tensor_parallel_size"] = (
                (config.num_replicas + (config.prefill.scaling.first_replicas if config.prefill else 0))
                * config.world_size,
                config.tensor_parallel_size,
            )
        may_split = not given.keys() & {"num_replicas", "autoscaling_config"} and config.enable_prefix_caching
        found = (
            plan_gpus(settings, workload, find_card(gpu), gpus, may_split)
            if gpu is not None
            else plan_cpu(settings, workload)
        )
        if write:
            chosen = found.settings() | ({"num_replicas": None} if config.autoscaling_config else {})
            kept = {
                name: value
                for name, value in given.items()
                if name not in settings and (name != "num_replicas" or not gpu)
            }
            entry = {name: value for name, value in (kept | chosen).items() if value is not None}
            _write(write, Spec.from_flags(model, entry).listening_on(host, port), force)
    console = plain_console(stderr=json)
    if json:
        print(as_json(found))
    else:
        console.print(render(found), width=min(console.width, 80))
    if config.swap_space:
        total_gib = config.swap_space * found.chosen.config.world_size
        console.print(f"\nEach replica also needs {total_gib:g} GiB of host memory for `swap_space`.")
    if write:
        console.print(f"\nWrote {write}. Start it with: rayllm serve {shlex.quote(str(write))}", soft_wrap=True)
        if variables := ctx.meta["environment"]:
            console.print(f"It leaves out what belongs in the environment: {', '.join(variables)}.", soft_wrap=True)


def check(
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option("--tensor-parallel-size", "-tp", min=1, metavar="N", help="Ranks. Default: one for each GPU."),
    ] = None,
    **flags: object,
) -> None:
    """Check this machine as a start would, without a model, and print what a bug report needs."""
    from rayllm.check import check_machine

    console = plain_console(soft_wrap=True)
    with exit_on_error():
        given = {name: value for name, value in flags.items() if value is not None}
        check_machine(ModelConfig.parse({"model": "none", **given}), tensor_parallel_size, console.print)


def run_batch(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As for `serve`. It may also follow --model.")],
    input_file: Annotated[Path, typer.Option("--input-file", "-i", metavar="IN", help="OpenAI's batch JSONL.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", metavar="OUT", help="A result for each line.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, whatever the output holds.")] = False,
    **flags: object,
) -> None:
    """Answer a file of requests, without a server. Run it again after a kill, and it goes on where it stopped."""
    os.environ.update({name: text for name, text in ctx.meta["environment"].items() if name == "HF_TOKEN"})
    with exit_on_error():
        config = ModelConfig.parse({"model": model} | {name: each for name, each in flags.items() if each is not None})
        from rayllm.serve.batch import run

        tally = run.run_batch(config, input_file, output_file, overwrite)
    plain_console(soft_wrap=True).print(f"Results in {output_file}: {tally.done}. Errors among them: {tally.errors}.")


def _write(path: Path, spec: Spec, force: bool) -> None:
    if path.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"--write is {str(path)!r}, but `rayllm serve` knows a config by its ending. Use .yaml.")
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            # Through JSON, so that shared parts are spelt out rather than given made-up anchors.
            yaml.safe_dump(json.loads(json.dumps(spec.document)), file, sort_keys=False)
    except FileExistsError:
        raise ConfigError(f"{path} exists. Choose another name, or pass --force to replace it.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _flags(kind: Any, panel: str, shown: Container[str] | None = None) -> Iterator[inspect.Parameter]:
    """A flag for each setting. Values stay text here, so that flags and files go through one parser."""
    for setting in fields(kind):
        if setting.name not in ("model", "models", "env_vars"):
            switch = isinstance(setting.default, bool)
            description = setting.metadata["description"]
            if setting.default not in (None, ()):
                description += f" Default: {setting.default}."
            names = ["--tensor-parallel-size", "-tp"] if setting.name == "tensor_parallel_size" else []
            option = typer.Option(
                None,
                *names,
                help=description,
                rich_help_panel=panel,
                metavar="" if switch else "VALUE",
                hidden=shown is not None and setting.name not in shown,
            )
            annotation = bool | None if switch else str | None
            yield inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


def _own_flags(command: Any) -> dict[str, Arity]:
    options = [each for each in command.params if each.param_type_name == "option"]
    own: dict[str, Arity] = {each.name: "switch" if each.is_flag else "value" for each in options}
    own["help"] = "switch"
    return own


class _VllmAware(TyperCommand):
    """Reads its line as `vllm serve` would, and passes on what that means in rayllm's own flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, console = _own_flags(self), plain_console(stderr=True, soft_wrap=True)
        try:
            translation = translate(read_line(args, own) | json.loads(os.environ.pop(_SECRETS_VARIABLE, "{}")), dashed)
        except ConfigError as error:
            console.print(f"Error: {error}", style="red")
            raise typer.Exit(2) from None
        for note in translation.notes:
            console.print(note)
        ctx.meta["environment"] = translation.environment
        model = translation.settings.pop("model", None)
        words = [_word(name, value, own.get(name) == "switch") for name, value in translation.settings.items()]
        return super().parse_args(ctx, words if model is None else [*words, "--", str(model)])


def _word(name: str, value: object, is_switch: bool) -> str:
    if is_switch:
        return dashed(name if value else f"no_{name}")
    return f"{dashed(name)}={value if isinstance(value, str) else json.dumps(value, default=str)}"


def _add(command: Callable[..., None], flags: Iterable[inspect.Parameter]) -> None:
    """Register a command, with `flags` in place of its `**flags`."""
    parameters = [*list(inspect.signature(command).parameters.values())[:-1], *flags]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(cls=_VllmAware)(command)


_add(serve, [*_flags(ModelConfig, "Model"), *_flags(ServiceConfig, "Service")])
_add(
    plan,
    [flag for flag in _flags(ModelConfig, "Model", _PLANNED) if flag.name != "tensor_parallel_size"]
    + [*_flags(ServiceConfig, "Service", ())],
)
_add(check, [flag for flag in _flags(ModelConfig, "Model") if flag.name in _CHECKED])
_add(run_batch, _flags(ModelConfig, "Model"))
app.command()(bench)


def _move_secrets_to_environment() -> None:
    """Any user can list a process's arguments, and Ray shows its driver's in the dashboard. So start again without."""
    if sys.argv[1:2] != ["serve"]:
        return
    words = sys.argv[2:]
    with contextlib.suppress(ConfigError):  # the command itself reports it
        secrets, others = split_secrets(words, _own_flags(cast(Any, typer.main.get_command(app)).commands["serve"]))
        if secrets:
            start = sys.orig_argv[: len(sys.orig_argv) - len(words)]
            os.execve(sys.executable, [*start, *others], os.environ | {_SECRETS_VARIABLE: json.dumps(secrets)})


def main() -> None:
    _move_secrets_to_environment()
    app()
