"""Images through the proxy, on all three chat APIs."""

import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import pytest
import transformers

from rayllm.config import ModelConfig
from rayllm.vision import image_processor
from tests.support.checkpoints import load_oracle
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import ready_replicas
from tests.support.images import MULTIMODAL, SMOLVLM, circle, file_of, image_part, noise, save_vision_model, user
from tests.support.metrics import idle_scrape
from tests.support.server import start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = pytest.mark.slow

GREEDY = {"model": "smol", "temperature": 0}
PICTURE = file_of(noise(0))


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        places = {"/moved": "/picture", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/other"}
        body = {"/picture": PICTURE, "/large": bytes(200_000)}.get(self.path)
        self.send_response(302 if self.path in places else 200 if body else 404)
        self.send_header("location", places.get(self.path, ""))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as site:
        site.paths = []
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = {"model": str(save_vision_model("Qwen3VL", tmp_path_factory.mktemp("vision"))), "served_model_name": "smol"}
    model |= {"limit_mm_per_prompt": {"image": 3, "video": 0}, "max_image_bytes": 100_000, "max_image_pixels": 1 << 20}
    with start_server([model | {"allowed_media_domains": ["127.0.0.1"]}], FAULT_INJECTION) as server:
        yield server


def chat(server, *parts):
    content = [each if isinstance(each, dict) else {"type": "text", "text": each} for each in parts]
    return server.http.post(
        "/v1/chat/completions", json=GREEDY | {"messages": [{"role": "user", "content": content}], "max_tokens": 16}
    )


def answer(server, *parts):
    return chat(server, *parts).raise_for_status().json()["choices"][0]["message"]["content"]


def linked(site, path):
    return {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{site.server_port}{path}"}}


def test_the_three_apis_give_one_answer_and_another_picture_gives_another(served, site):
    url, expected = image_part(PICTURE)["image_url"]["url"], answer(served, image_part(PICTURE), "What is it?")
    assert expected == answer(served, linked(site, "/moved"), "What is it?")
    assert expected != answer(served, image_part(noise(1)), "What is it?")

    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What is it?"}]
    first = sdk(served).responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=16, **GREEDY)
    assert first.output_text == expected
    second = sdk(served).responses.create(input="And?", previous_response_id=first.id, max_output_tokens=16, **GREEDY)
    assert second.usage.input_tokens_details.cached_tokens >= 32, "a stored conversation keeps its picture"

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    messages = [{"role": "user", "content": [block, {"type": "text", "text": "What is it?"}]}]
    client = anthropic.Anthropic(base_url=served.url, api_key="none")
    reply = client.messages.create(model="smol", messages=messages, max_tokens=16, extra_body={"temperature": 0})
    assert reply.content[0].text == expected
    assert client.messages.count_tokens(model="smol", messages=messages).input_tokens == first.usage.input_tokens

    def tokens_with_result(*content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
        usage = client.messages.create(model="smol", messages=[*messages, call, result], max_tokens=1).usage
        return usage.input_tokens + usage.cache_read_input_tokens

    assert tokens_with_result(block, block) == tokens_with_result(block) + 17, "a tool's screenshot is seen"


def test_a_bad_image_is_a_400_that_names_its_cause(served, site):
    refusals = [
        ([image_part(b"no image")], "messages[0].content[0]` cannot be read"),
        ([image_part(PICTURE[:-200])], "cannot be read"),
        ([image_part(file_of(noise(0), "TIFF"))], "The formats are PNG"),
        ([image_part(circle("red", (4000, 1)))], "cannot be read"),
        ([image_part(circle("red", (1100, 1000)))], "max_image_pixels"),
        ([image_part(noise(0, 200, 200))], "max_image_bytes"),
        ([image_part(PICTURE)] * 4, "at most 3 images"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png,abc"}}], "not a data URL in base64"),
        ([{"type": "image_url", "image_url": {"url": "file:///etc/hostname"}}], "allowed_media_domains"),
        ([{"type": "image_url", "image_url": 3}], "needs the image as a URL"),
        ([linked(site, "/away")], "allowed_media_domains"),
        ([linked(site, "/loop")], "redirects more than 5"),
        ([linked(site, "/large")], "max_image_bytes"),
        ([linked(site, "/absent")], "answered 404"),
        ([image_part(PICTURE), "a" * 230], "maximum context length"),
    ]
    for parts, words in refusals:
        reply = chat(served, *parts)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), (words, reply.text)
    assert "/other" not in site.paths
    assert "It cannot embed" in served.http.post("/v1/embeddings", json={"input": "a"}).text
    assert served.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "b"}).status_code == 404


def kill_worker(server):
    (replica,) = ready_replicas(server).values()
    os.kill(replica["workers"][0]["pid"], signal.SIGKILL)


def test_64_streams_with_pictures_of_their_own_survive_a_killed_worker(served):
    client = sdk(served)

    def start(salt):
        fields = {"extra_body": {"ignore_eos": True, "cache_salt": salt}, "max_tokens": 40}
        return [Reader(client, fields | {"messages": user(noise(seed), "What?"), "seed": seed}) for seed in range(64)]

    with slow_steps(served):
        readers = start("a")
        wait_for(lambda: sum(bool(each.times) for each in readers) > 4, 120, "first tokens")
        kill_worker(served)
    assert [each.outcome() for each in readers] == [each.outcome() for each in start("b")]
    assert idle_scrape(served)("requests_resumed_total") > 4


@pytest.mark.exhaustive
def test_smolvlm_gives_transformers_answers_also_across_a_killed_worker():
    question, options = "Describe this image.", {"size": {"longest_edge": 512}}
    model = {"model": SMOLVLM, "served_model_name": "smol", "dtype": "float32", "mm_processor_kwargs": options}
    tokenizer, oracle = transformers.AutoTokenizer.from_pretrained(SMOLVLM), load_oracle(SMOLVLM, MULTIMODAL)
    processor = transformers.Idefics3Processor(
        image_processor(ModelConfig.parse(model)), tokenizer, 64, tokenizer.chat_template
    )
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}],
        add_generation_prompt=True,
    )
    answers = set()
    with start_server([model], FAULT_INJECTION) as server:
        for colour in "red", "blue":
            inputs = processor(text=text, images=[circle(colour)], return_tensors="pt")
            ids = oracle.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            with slow_steps(server):
                reader = Reader(sdk(server), GREEDY | {"messages": user(circle(colour), question), "max_tokens": 30})
                wait_for(lambda own=reader: own.times or own.error, 120, "the first token")
                if colour == "blue":
                    kill_worker(server)
            found = "".join(reader.outcome()[0, "text"])
            assert found == tokenizer.decode(ids, skip_special_tokens=True)
            answers.add(found)
        assert len(answers) == 2
        assert idle_scrape(server)("requests_resumed_total") == 1
