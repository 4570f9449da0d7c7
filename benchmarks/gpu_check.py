"""Test and time the GPU path, and write a report: `python -m benchmarks.gpu_check [FOLDER]`.

It needs torch, triton, transformers, numba and pytest, and no network. Without a GPU it runs the same steps at toy
size in Triton's interpreter, which proves the check itself and measures nothing of use.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
# The tests run side by side, since most of their time is compiling. The benchmarks then have the GPU in turn.
TESTS_S, BENCHMARK_S, TOTAL_S = (240, 180, 1400) if ON_GPU else (1500, 600, 3000)

TESTS = {
    "preflight": ["tests/startup/test_preflight.py", "-m", "not exhaustive"],
    "attention": ["tests/kernels/test_triton.py", "-k", "mixed_batch or other_gpus"],
    "kernels": ["tests/kernels/test_triton.py", "-k", "not (mixed_batch or other_gpus)"],
    "sampler": ["tests/kernels/test_triton_sampling.py"],
    "models": ["tests/kernels/test_triton_model.py"],
    "matmuls": ["tests/kernels/test_triton_quantized.py", "-k", "matmuls"],
    "experts": ["tests/kernels/test_triton_quantized.py", "-k", "not matmuls"],
    "families": ["tests/kernels/test_triton_formats.py", "-k", "family and not other_parts"],
    "other-families": ["tests/kernels/test_triton_formats.py", "-k", "other_parts"],
    "latent": ["tests/kernels/test_triton_latent.py"],
    "recurrent": ["tests/kernels/test_triton_recurrent.py", "tests/gpu/test_recurrent_steps.py", "-k", "not compile"],
    "formats": ["tests/kernels/test_triton_formats.py", "-k", "not family"],
    "vendor": ["tests/kernels/test_triton_vendor.py"],
    "graphs": ["tests/gpu/test_steps.py", "-k", "not every_kind"],
    "steps": ["tests/gpu/test_steps.py", "-k", "every_kind"],
    "speculation": ["tests/gpu/test_speculation.py", "-k", "not (eagle3 or mtp)"],
    "speculation-heads": ["tests/gpu/test_speculation.py", "-k", "eagle3 or mtp"],
    "adapters": ["tests/gpu/test_extras.py", "-k", "adapters"],
    "pooling-and-images": ["tests/gpu/test_extras.py", "-k", "not adapters"],
    "ranks": ["tests/gpu/test_ranks.py", "-k", "not killed and not own_gpus and not fused"],
    "all-reduce": ["tests/gpu/test_collectives.py", "-k", "same_bits or two_ranks"],
    "all-reduce-faults": ["tests/gpu/test_collectives.py", "-k", "not (same_bits or two_ranks or own_gpus)"],
    "all-reduce-models": ["tests/gpu/test_ranks.py", "-k", "fused"],
    "pipeline": ["tests/gpu/test_layouts.py", "-k", "pipeline"],
    "expert-parallel": ["tests/gpu/test_layouts.py", "-k", "experts"],
    "split-prefill": ["tests/gpu/test_layouts.py", "-k", "prefill"],
    "recovery": ["tests/gpu/test_ranks.py", "-k", "killed"],
    "keeper": ["tests/gpu/test_keeper.py", "-k", "sigkill"],
    "keeper-faults": ["tests/gpu/test_keeper.py", "-k", "illegal"],
    "keeper-formats": ["tests/gpu/test_keeper.py", "-k", "packed"],
    "collectives": ["tests/gpu/test_ranks.py", "tests/gpu/test_collectives.py", "-k", "own_gpus"],
}
# With this many GPUs all of a step's tests can run, so a skip would hide a failure.
GPUS_NEEDED = {
    "ranks": 1,
    "all-reduce": 1,
    "all-reduce-faults": 1,
    "all-reduce-models": 1,
    "keeper": 1,
    "keeper-faults": 1,
    "keeper-formats": 1,
    "pipeline": 1,
    "expert-parallel": 1,
    "split-prefill": 1,
    "recovery": 2,
    "collectives": 2,
}
BENCHMARKS = {
    "8b": ["benchmarks.gpu_engine", "8b"],
    "8b-fp8": ["benchmarks.gpu_engine", "8b-fp8"],
    "matrix-speed": ["benchmarks.gpu_linear"],
    "attention-speed": ["benchmarks.gpu_attention"],
    "vendor-choices": ["benchmarks.gpu_vendor"],
    "70b-rank": ["benchmarks.gpu_engine", "70b-rank"],
    **{f"{each}-speed": ["benchmarks.gpu_speculation", each] for each in ("ngram", "draft_model", "eagle3")},
}


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float
    output: str


def skips(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.startswith("SKIPPED")]


def wrongly_skipped(name: str, output: str, gpus: int) -> bool:
    return name in GPUS_NEEDED and gpus >= GPUS_NEEDED[name] and bool(skips(output))


def run(name: str, arguments: list[str], timeout_s: float, folder: Path, environment: dict[str, str]) -> Outcome:
    """In a process of its own, so that a fault or a hang of the device spoils one step only."""
    began, out_path, log_path = time.monotonic(), folder / f"{name}.txt", folder / f"{name}.log"
    with out_path.open("wb") as out, log_path.open("wb") as log:
        command = [sys.executable, "-u", "-m", *arguments]
        process = subprocess.Popen(command, stdout=out, stderr=log, cwd=ROOT, env=environment, start_new_session=True)
        try:
            verdict = "FAILED" if process.wait(max(1, timeout_s)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    output = out_path.read_text(errors="replace")
    if verdict == "passed" and wrongly_skipped(name, output, torch.cuda.device_count()):
        verdict = "FAILED: skipped a test that could run"
    if verdict != "passed":
        output += log_path.read_text(errors="replace")[-2000:]
    print(f"{name}: {verdict}", file=sys.stderr)
    return Outcome(name, verdict, time.monotonic() - began, output.strip())


def write_report(tests: list[Outcome], benchmarks: list[Outcome]) -> str:
    count = torch.cuda.device_count()
    hardware = f"{count} x {torch.cuda.get_device_name()}" if ON_GPU else "NO GPU: toy sizes in Triton's interpreter"
    lines = ["# GPU check", "", f"{hardware}; torch {torch.__version__}; triton {triton.__version__}", ""]
    for each in tests:
        if each.verdict != "passed":
            lines += [f"## {each.name}", "", "```", each.output[-3000:], "```", ""]
    for each in benchmarks:
        lines += [f"## {each.name}", "", "```", each.output, "```", ""]
    lines += ["## Summary", "", "| Step | Verdict | Seconds | Tests |", "| --- | --- | --- | --- |"]
    for each in (*tests, *benchmarks):
        counts = each.output.rpartition("\n")[2] if each in tests and each.verdict == "passed" else ""
        verdict = "not run" if counts and "passed" not in counts else each.verdict
        lines.append(f"| {each.name} | {verdict} | {each.seconds:.0f} | {counts} |")
    return "\n".join([*lines, "", *(f"- {line}" for each in tests for line in skips(each.output)), ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path("build/gpu-check"), help="for the report and the logs"
    )
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *BENCHMARKS], default=[*TESTS, *BENCHMARKS])
    options = parser.parse_args()
    folder, deadline = options.folder.absolute(), time.monotonic() + TOTAL_S
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}

    def test(name: str) -> Outcome:
        flags = ["-q", "-rfs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
        # Kernels that are timed beside other tests must not reach the cache that servers read.
        private = environment | {"XDG_CACHE_HOME": str(folder / "cache")}
        return run(name, ["pytest", *flags, *TESTS[name]], TESTS_S, folder, private)

    with ThreadPoolExecutor(len(TESTS) if ON_GPU else 1) as threads:
        tests = list(threads.map(test, [name for name in TESTS if name in options.only]))
    environment["TRITON_INTERPRET"] = str(int(not ON_GPU))
    benchmarks = [
        run(name, arguments, min(BENCHMARK_S, deadline - time.monotonic()), folder, environment)
        for name, arguments in BENCHMARKS.items()
        if name in options.only
    ]
    report = write_report(tests, benchmarks)
    (folder / "report.md").write_text(report)
    print(report)
    return int(any(each.verdict != "passed" for each in (*tests, *benchmarks)))


if __name__ == "__main__":
    sys.exit(main())
