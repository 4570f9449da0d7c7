"""rayllm and its peer, one at a time. Unless told otherwise: SmolLM2-135M-Instruct, and no speculation."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import SMOL, Server, free_port, start_server

OFF = {"num_speculative_tokens": 0}


def add_peer_options(parser):
    parser.add_argument("--llama-server", help="llama.cpp's server, compiled for this CPU (GGML_NATIVE)")
    parser.add_argument("--gguf", help="the same model as an F16 GGUF file")


@contextmanager
def rayllm(model=SMOL, **settings):
    with start_server([{"model": model, "served_model_name": "smol", "speculative_config": OFF} | settings]) as server:
        yield server.url


@contextmanager
def llama_cpp(llama_server, gguf, *flags):
    if not all(path and Path(path).is_file() for path in (llama_server, gguf)):
        raise SystemExit(f"--llama-server and the GGUF must both be files, but are {llama_server!r} and {gguf!r}.")
    port, threads = free_port(), len(os.sched_getaffinity(0))
    with Server([llama_server, "-m", gguf, "--port", str(port), "-t", str(threads), *flags], port) as server:
        server.wait_ready()
        yield server.url


def servers(llama_server, gguf, quantization=None):
    """Yields each server's name and URL while it is the only one running."""
    with rayllm(quantization=quantization) as url:
        yield "rayllm", url
    if llama_server:
        with llama_cpp(llama_server, gguf, "-np", "16", "-c", "73728") as url:
            yield "llama.cpp", url
