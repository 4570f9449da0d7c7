"""Agent frameworks each complete a tool round trip and a typed answer, on every API that they speak, streamed and not.

They run in an environment of their own, whose Python `RAYLLM_CLIENTS_PYTHON` names. `make test-clients` sets that up.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.scripted import SMOL, ScriptedBackend, listening, load_tokenizer, scripted_app
from tests.support.server import start_server

PROGRAMS = Path(__file__).parent / "programs"
PAGE = Path(__file__).parents[2] / "docs/clients.md"
# Turns off every client's tracing, update checks, remote price lists and reading of `.env` files.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}
TEMPLATE = "<tool_call><think>{{ tools | tojson }}\n{% for message in messages %}{{ message | tojson }}\n{% endfor %}"
ROME = {"city": "Rome", "capital": True}

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif("RAYLLM_CLIENTS_PYTHON" not in os.environ, reason="`make test-clients` installs the clients"),
]
each_client = pytest.mark.parametrize("client", ["agents_sdk", "pydantic_ai", "langchain", "litellm", "anthropic"])


def run(home, *arguments):
    command = [os.environ["RAYLLM_CLIENTS_PYTHON"], *arguments]
    environment = OFFLINE | {"HOME": str(home), "PYTHONPATH": str(PROGRAMS)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outcomes(client, home, url, model, tool_choice):
    found = json.loads(run(home, PROGRAMS / f"use_{client}.py", url, model, tool_choice).splitlines()[-1])
    errors = [f"{case}\n{outcome['error']}" for case, outcome in found.items() if "error" in outcome]
    assert not errors, "\n".join(errors)
    return found


def call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class CapableModel(ScriptedBackend):
    """Does what SmolLM2 cannot: it reasons, speaks, and chooses to call two tools at once."""

    def __init__(self):
        super().__init__(load_tokenizer(SMOL, TEMPLATE, tool_call_parser="hermes"))
        self.histories = []

    async def open(self, request):
        tools, *messages = self.tokenizer.decode(request.choices[0].prompt).splitlines()
        names = re.findall(r'"name": "(\w+)"', tools)
        if json.loads(messages[-1])["role"] == "tool":
            self.histories.append(list(map(json.loads, messages)))
            answer = "Both are sunny."
        elif names == ["weather"]:
            answer = f"I will look.{call('weather', {'city': 'Paris'})}{call('weather', {'city': 'Rome'})}"
        else:  # some clients ask for a typed answer as a call of a tool that they make up
            answer = call(names[0], ROME) if names else json.dumps(ROME)
        self.says(f"<think>Let me see.</think>{answer}")
        return await super().open(request)


@each_client
def test_on_a_real_server(client, server, tmp_path):
    for case, outcome in outcomes(client, tmp_path, server.url, "smol", "required").items():
        assert outcome["cities"], case
        assert outcome["answer"].strip(), case
        assert outcome["place"]["city"] in ("Paris", "Rome"), case


@each_client
def test_with_reasoning_and_parallel_calls(client, tmp_path):
    model = CapableModel()
    with listening(scripted_app({"m": model})) as url:
        found = outcomes(client, tmp_path, url, "m", "auto")
    for (case, outcome), history in zip(found.items(), model.histories, strict=True):
        assert outcome == {"cities": ["Paris", "Rome"], "answer": "Both are sunny.", "place": ROME}, case
        assert [turn["role"] for turn in history] == ["user", "assistant", "tool", "tool"], case
        _, answer, *results = history
        asked = {each["id"]: each["function"]["arguments"]["city"] for each in answer["tool_calls"]}
        told = {each["tool_call_id"]: each["content"] for each in results}
        assert told == {call_id: f"It is sunny in {city}." for call_id, city in asked.items()}, case
        assert answer["content"] == "I will look.", case


def test_the_examples_in_the_docs_run(tmp_path):
    examples = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    name = re.search(r'MODEL = "(.*)"', examples)[1]
    with listening(scripted_app({name: ScriptedBackend(load_tokenizer())})) as url:
        program = "import common\n" + examples.replace("http://127.0.0.1:8000", url)
        assert run(tmp_path, "-c", program, url, name, "auto").splitlines() == ["Hello there."] * 5


def test_langchain_retrieves_from_the_config_for_retrieval(tmp_path):
    (application,) = yaml.safe_load((PAGE.parents[1] / "configs/rag.yaml").read_text())["applications"]
    with start_server(**application["args"]) as server:
        found = json.loads(run(tmp_path, PROGRAMS / "retrieve_with_langchain.py", server.url, "", "").splitlines()[-1])
    assert found["retrieved"] == found["best"] == "The lighthouse keeper has a cat named Biscuit."
    assert "Biscuit" in found["answer"]
