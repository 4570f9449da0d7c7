"""The most tokens a second that this machine's memory and vector units allow on a workload. It needs `cc`."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from transformers import AutoConfig


class Machine(NamedTuple):
    """Each in a second, on all cores."""

    bytes: float
    float_operations: float
    integer_operations: float

    @staticmethod
    def measure():
        with TemporaryDirectory() as folder:
            source, program = Path(__file__).with_suffix(".c"), f"{folder}/probe"
            subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
            return Machine(*map(float, subprocess.check_output([program]).split()))

    def __str__(self):
        read, floats, integers = (each / 1e9 for each in self)
        return f"{read:.1f} GB/s, {floats:.0f} GFLOP/s in float32, {integers:.0f} GOP/s in integers"


def limit(machine, model, load, int8):
    """Of a Llama. It counts matmuls, attention, and one reading of the weights and of the KV cache for each step.

    One client's prefill and decoding take turns. With several, arithmetic and reading may overlap completely.
    """
    config = AutoConfig.from_pretrained(model)
    width, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
    body = config.num_hidden_layers * width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    head = config.vocab_size * width
    weight_s = 2 / (machine.integer_operations if int8 else machine.float_operations)
    pair_s = 4 * config.num_hidden_layers * width / machine.float_operations

    def compute_s(start, count, sampled):
        return (count * body + sampled * head) * weight_s + count * (start + count / 2) * pair_s

    prompt, steps = load.prefix_len + load.input_len, load.output_len - 1
    prefill_s = compute_s(load.prefix_len, load.input_len, 1) + compute_s(0, load.prefix_len, 0) / load.num_prompts
    decode_s = compute_s(prompt, steps, steps)
    kv_bytes = 4 * config.num_hidden_layers * kv_width * (load.input_len + steps / 2)
    shared_bytes = (body + head) * (1 if int8 else 2) + 4 * config.num_hidden_layers * kv_width * load.prefix_len
    read_s = steps * (shared_bytes / load.max_concurrency + kv_bytes) / machine.bytes
    request_s = prefill_s + max(decode_s, read_s) if load.max_concurrency == 1 else max(prefill_s + decode_s, read_s)
    return load.output_len / request_s
