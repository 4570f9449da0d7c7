"""`rayllm run-batch`, as a command."""

import json
import subprocess
import sys

import psutil
import pytest

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.serve.batch.run import run_batch
from tests.support.server import ROOT, wait_for

pytestmark = pytest.mark.slow

EXAMPLE = (ROOT / "examples/batch.jsonl").read_bytes().splitlines()


def request(name, url="/v1/completions", method="POST", **body):
    body = {"prompt": f"Story {name}", "max_tokens": 24, "temperature": 0, "ignore_eos": True} | body
    return json.dumps({"custom_id": str(name), "method": method, "url": url, "body": body}).encode()


BAD = {
    b'{"custom_id": "cut", "body": {': "not valid JSON",
    b'{"custom_id": "caf\xe9"}': "not valid JSON",
    b"[1]": "must be a JSON object",
    b'{"custom_id": "bare"}': "`url` is required",
    request("get", method="GET"): "must be POST",
    request("route", "/v1/images"): "no route",
    request("stream", stream=True): "cannot `stream`",
    request("long", prompt="word " * 300): "context length",
    request("model", model="another"): "does not exist",
    request("embed", "/v1/embeddings", input="a"): "cannot embed",
}


def test_a_killed_run_goes_on_and_every_line_gets_one_result_in_order(tmp_path, tiny_smol):
    source, target, lines = tmp_path / "in.jsonl", tmp_path / "out.jsonl", [*EXAMPLE, *BAD, *map(request, range(200))]
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join([*lines, request(0)]))
    command = [sys.executable, "-m", "rayllm", "run-batch", "-i", source, "-o", target, "--model", tiny_smol["model"]]
    command += ["--max-num-seqs", "4", "--max-model-len", "256"]
    config = ModelConfig(tiny_smol["model"])

    def written():
        assert first.poll() is None
        return target.read_bytes().count(b"\n") if target.exists() else 0

    with psutil.Popen(command, cwd=ROOT) as first:
        try:
            wait_for(lambda: written() > 20, 120, "the first results")
            first.suspend()
            with pytest.raises(ConfigError, match="Another run is writing"):
                run_batch(config, source, target, overwrite=True)
        finally:
            children = first.children(recursive=True)
            first.kill()
    assert not psutil.wait_procs(children, timeout=20)[1], "its workers end with it"
    kept = target.read_bytes()
    assert kept.count(b"\n") < len(lines)
    target.write_bytes(kept[:-30])

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=True)
    assert f": {len(lines) + 1}. Errors among them: {len(BAD)}." in done.stdout
    assert "100%" in done.stderr
    assert target.read_bytes().startswith(kept[: kept.rindex(b"\n", 0, -30)])
    results = list(map(json.loads, target.read_bytes().splitlines()))
    good = [each for each in results if each["error"] is None]
    assert [each["custom_id"] for each in good] == ["capital", "greeting", "story", *map(str, range(200)), "0"]
    assert len({each["id"] for each in results}) == len(results)
    assert good[3]["response"]["body"]["choices"] == good[-1]["response"]["body"]["choices"]
    for place, words in enumerate(BAD.values(), len(EXAMPLE)):
        assert words in results[place]["error"]["message"]
        assert results[place]["error"]["line"] == 2 * place + 1

    whole = target.read_bytes()
    assert run_batch(config, source, target, overwrite=False).done == len(results)
    source.write_bytes(b"\n".join(lines[1:]))
    with pytest.raises(ConfigError, match=r"Line 1 of .* is no result of this input"):
        run_batch(config, source, target, overwrite=False)
    with pytest.raises(ConfigError, match="not the input"):
        run_batch(config, target, target, overwrite=True)
    assert target.read_bytes() == whole
