"""rayllm on Ray Serve. A Serve config names `rayllm.serve:build_app` as its import path."""

import logging
import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.serve import Application

    from rayllm.serve.handle import ModelHandle, Reply

__all__ = ["ModelHandle", "Reply", "build_app", "configure_proxies"]


def __getattr__(name: str) -> object:
    if name not in ("ModelHandle", "Reply"):
        raise AttributeError(f"module 'rayllm.serve' has no attribute {name!r}")
    return getattr(import_module("rayllm.serve.handle"), name)


def build_app(args: Mapping[str, object]) -> "Application":
    """The application for the settings in `args`, which may also be Ray Serve LLM's.

    Raises ConfigError for any fault that can be found this early.
    """
    # Here, because worker actors import this package but not Serve.
    from rayllm.errors import ConfigError
    from rayllm.serve.app.application import BuildError, assemble
    from rayllm.serve.launch.ray_llm import read_args

    try:
        config, notes = read_args(args)
        for note in notes:
            logging.getLogger("ray.serve").warning("%s", note)
        os.environ.update(config.env_vars)  # building reads HF_TOKEN, for one
        return assemble(config)
    except ConfigError as error:
        raise BuildError(str(error)) from None


def configure_proxies() -> None:
    """Serve's controller calls this as it starts, if RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH names it."""
    from rayllm.serve import ray_compat
    from rayllm.serve.proxy.limits import ProxyLimits
    from rayllm.serve.proxy.monitor import HAProxyMonitor

    ray_compat.wait_longer_for_proxies()
    ray_compat.quarantine_ports_for(ProxyLimits.default().hard_stop_s + 30)
    ray_compat.replace_dead_proxies_at_once()
    ray_compat.extend_haproxy_manager(HAProxyMonitor)
