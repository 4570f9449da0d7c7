"""`rayllm serve`: a Ray of our own for the life of one command, with nothing left behind."""

import contextlib
import http.client
import json
import logging
import os
import shlex
import signal
import time
from collections.abc import Iterator
from functools import partial
from typing import NoReturn
from urllib.parse import urlsplit

import psutil
import pydantic
import ray
from ray import serve
from ray.serve.schema import ApplicationStatus, ServeDeploySchema
from rich.console import Console

from rayllm.engine.recovery.supervision import ModelView
from rayllm.errors import ConfigError, EngineError
from rayllm.pooling import read_pooling
from rayllm.protocol.channel import listen
from rayllm.protocol.health import State
from rayllm.serve import ray_compat
from rayllm.serve.app.application import check
from rayllm.serve.app.placement import place
from rayllm.serve.control.serve_status import deployment_name
from rayllm.serve.launch.ports import free_ports
from rayllm.serve.launch.ray_watch import watching_ray
from rayllm.serve.launch.spec import Spec

_POLL_S = 0.5


def run(spec: Spec, dashboard: bool, console: Console) -> None:
    """Returns after Ctrl-C or SIGTERM. Raises ConfigError or EngineError if the service cannot start, or is lost."""
    _stop_on_signals()
    with contextlib.suppress(KeyboardInterrupt):
        schema = _validate(spec)
        console.print("Starting Ray")
        with _own_ray(dashboard, console) as dashboard_url:
            place(spec.service, may_grow=False)
            _deploy(schema)
            _wait_until_ready(spec, console)
            console.print(_welcome(spec, dashboard_url))
            try:
                while True:
                    time.sleep(1)
            except KeyboardInterrupt:
                timeout_s = spec.service.shutdown_timeout_s
                console.print(f"Stopping. Open requests have {timeout_s:g} s to finish. Ctrl-C ends them now.")
                _drain(spec)


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)


def _validate(spec: Spec) -> ServeDeploySchema:
    try:
        schema = ServeDeploySchema.model_validate(spec.document)
    except pydantic.ValidationError as error:
        problems = (f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors())
        raise ConfigError(f"Ray Serve refuses the config. {'; '.join(problems)}") from None
    try:
        listen(spec.host, spec.port)[0].close()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {spec.host}:{spec.port}: {error}. Choose another --host or --port."
        ) from None
    check(spec.service)
    return schema


@contextlib.contextmanager
def _own_ray(dashboard: bool, console: Console) -> Iterator[str | None]:
    # Their fixed defaults would clash with another server on this machine.
    for name, port in zip(("HAPROXY_METRICS", "HAPROXY_STATS", "FALLBACK_PROXY_HTTP"), free_ports(3), strict=True):
        os.environ.setdefault(f"RAY_SERVE_{name}_PORT", str(port))
    ray_compat.use_any_dashboard_agent_port()
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # Serve gives up too soon on a busy machine
    try:
        context = ray.init(
            address="local", namespace="serve", include_dashboard=dashboard, logging_level=logging.WARNING
        )
        _stop_on_signals()  # Ray has put in its own
        ray_compat.hide_raylets_last_words()
        with watching_ray(partial(_exit_without_ray, console, ray_compat.logs_folder())):
            yield context.dashboard_url
    except ray.exceptions.RayError as error:
        raise EngineError(f"Ray failed, perhaps for lack of memory or CPU: {error}") from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()


def _end_descendants() -> None:
    """Ray's own shutdown leaves the workers that it has not yet heard from."""
    family = set(psutil.Process().children(recursive=True))
    with contextlib.suppress(Exception):
        ray.shutdown()
    family.update(psutil.Process().children(recursive=True))
    _kill(family)


def _exit_without_ray(console: Console, logs_folder: str, ended: str) -> NoReturn:
    """Skips Ray's own shutdown, which would wait for the parts that have ended."""
    try:
        _kill(set(psutil.Process().children(recursive=True)))
        advice = f"Lack of memory is a common cause. Its logs are in {logs_folder}."
        console.print(f"Error: Ray itself has stopped, because its {ended} ended. {advice}", style="red")
    finally:
        os._exit(1)


def _kill(family: set[psutil.Process]) -> None:
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(list(family), timeout=5)


def _deploy(schema: ServeDeploySchema) -> None:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config or {"log_level": "WARNING"},  # for Serve's own actors, not for ours
        tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
    ray_compat.deploy(schema)


def _wait_until_ready(spec: Spec, console: Console) -> None:
    name = spec.application.get("name", "default")
    shown: dict[str, str] = {}
    while True:
        time.sleep(_POLL_S)
        status = serve.status().applications.get(name)
        if status is None:
            continue
        for model in spec.service.models:
            deployment = deployment_name("supervisor", model)
            if deployment not in status.deployments or status.deployments[deployment].status != "HEALTHY":
                continue
            view = _view(deployment, name)
            if view.state is State.FAILED:
                raise ConfigError(view.detail)
            logged = any(each.engine.fault for each in view.replicas)  # by the engine, with the stacks
            if not logged and shown.get(model.name) != (detail := view.detail or view.state):
                console.print(f"{model.name}: {detail}")
                shown[model.name] = detail
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            failed = [each.message for each in status.deployments.values() if each.status == "DEPLOY_FAILED"]
            raise EngineError(_cause(failed[0] if failed else status.message))
        if status.status == ApplicationStatus.RUNNING and _healthy(spec.url):
            return


def _view(deployment: str, application: str) -> ModelView:
    try:
        view: ModelView = serve.get_deployment_handle(deployment, application).view.remote().result(timeout_s=5)
    except (TimeoutError, ray.exceptions.RayError):
        return ModelView()
    return view


def _cause(traceback: str) -> str:
    """Serve reports a failure as a traceback. A ConfigError's own message says all that there is to say."""
    return traceback.rpartition(f"{ConfigError.__name__}: ")[2].strip()


def _healthy(url: str) -> bool:
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=5)) as connection:
        try:
            connection.request("GET", f"{parts.path}/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("completions", {"prompt": "The capital of France is", "max_tokens": 16}),
    "embed": ("embeddings", {"input": "Paris is in France."}),
    "score": ("rerank", {"query": "Where is Paris?", "documents": ["Paris is in France."]}),
}


def _welcome(spec: Spec, dashboard_url: str | None) -> str:
    pooling = read_pooling(model := spec.service.models[0])
    route, fields = _FIRST_REQUESTS[pooling.task if pooling else "generate"]
    body = json.dumps({"model": model.name} | fields)
    keyed = spec.service.api_keys_file or os.environ.get("RAYLLM_API_KEYS")
    key = ' -H "Authorization: Bearer $API_KEY"' if keyed else ""
    dashboard = f"Ray dashboard: http://{dashboard_url}\n" if dashboard_url else ""
    return f"\n{dashboard}Serving at {spec.url}/v1\n\n  curl {spec.url}/v1/{route}{key} -d {shlex.quote(body)}\n"


def _drain(spec: Spec) -> None:
    """Serve stops the ingress first, and the models after it. Its proxy stays up meanwhile, to carry the replies."""
    name = spec.application.get("name", "default")
    ray_compat.begin_deleting(name)
    deadline = time.monotonic() + spec.service.shutdown_timeout_s + 10
    while name in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.1)
