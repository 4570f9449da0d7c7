"""What ordinary clients send, through the real server."""

import httpx

from tests.support.api import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, WEATHER, error_of

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def prompt_ids(api, **fields):
    return api.reply(CHAT, return_token_ids=True, max_tokens=1, **fields)["prompt_token_ids"]


def test_empty_tools_are_no_tools(api):
    plain = prompt_ids(api)
    assert prompt_ids(api, tools=[]) == prompt_ids(api, tools=None, tool_choice="auto") == plain
    assert prompt_ids(api, tools=[WEATHER], tool_choice="none") == plain
    assert api.refusal(CHAT, tool_choice="required")["param"] == "tool_choice"
    unknown = {"type": "function", "function": {"name": "other"}}
    assert api.refusal(CHAT, tools=[WEATHER], tool_choice=unknown)["param"] == "tool_choice"


def test_every_message_that_we_emit_can_be_sent_back(api):
    tools = {"tools": [WEATHER], "tool_choice": WEATHER}
    called, cut = (api.choice(CHAT, max_tokens=limit, **tools)["message"] for limit in (64, 22))
    assert called["content"] is None
    for message in (called, cut, api.choice(CHAT)["message"]):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Sun"} for call in message.get("tool_calls", [])
        ]
        assert api.reply(CHAT, messages=[*HELLO, message, *(results or HELLO)], tools=[WEATHER], max_tokens=1)


def test_text_parts_are_the_plain_string_in_any_role(api):
    roles = ("system", "user", "assistant", "tool")
    parts = [{"role": role, "content": [{"type": "text", "text": f"As {role}."}]} for role in roles]
    plain = [{"role": role, "content": f"As {role}."} for role in roles]
    assert prompt_ids(api, messages=parts) == prompt_ids(api, messages=plain)


def test_an_image_is_refused_by_a_text_model(api):
    messages = [{"role": "user", "content": [IMAGE]}]
    for path, name in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        error = api.refusal(path, **{name: messages})
        assert error["param"] == f"{name}[0].content[0]"
        assert "only text" in error["message"]


def test_developer_is_system(api):
    developer, system = ([{"role": role, "content": "Be brief."}, *HELLO] for role in ("developer", "system"))
    assert prompt_ids(api, messages=developer) == prompt_ids(api, messages=system)


def test_max_completion_tokens_wins(api):
    assert api.reply(CHAT, max_completion_tokens=2, max_tokens=9, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_fields_that_change_nothing_are_ignored(api):
    extras = {"store": True, "metadata": {"a": "b"}, "stream_options": {}, "user": "u", "unheard_of": [1]}
    assert api.text(CHAT, modalities=["text"], use_beam_search=False, **extras) == api.text(CHAT)


def test_unsupported_fields_that_would_change_the_output_are_refused(api):
    for path, name, value in (
        (COMPLETIONS, "suffix", "the end"),
        (COMPLETIONS, "use_beam_search", True),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "web_search_options", {}),
        (CHAT, "chat_template", "{{ 1 }}"),
        (RESPONSES, "conversation", "conv_1"),
    ):
        error = api.refusal(path, **{name: value})
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


def test_a_body_is_read_as_json_whatever_its_type(api):
    body = '{"model": "smol", "prompt": "café"}'
    expected = api.reply("/tokenize", prompt="café")
    for content_type, encoding in (
        ("application/json; charset=utf-8", "utf-8"),
        ("application/json", "utf-8-sig"),
        ("application/json; charset=ISO-8859-1", "latin1"),
        ("application/x-www-form-urlencoded", "utf-8"),
    ):
        reply = api.http.post("/tokenize", content=body.encode(encoding), headers={"content-type": content_type})
        assert reply.json() == expected


def test_another_sites_page_cannot_make_a_browser_generate(api):
    def send(origin, content_type):
        return api.http.post(CHAT, content=api.body(CHAT), headers={"origin": origin, "content-type": content_type})

    for content_type in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"):
        assert error_of(send("https://other.example", content_type), 403)["code"] == "origin_not_allowed"
    assert send(api.url, "text/plain").status_code == 200
    asking = {"origin": "https://other.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in api.http.options(CHAT, headers=asking).headers


def test_every_refusal_has_the_same_shape_and_an_id(api):
    for response, status, code in (
        (api.post(CHAT, model="gpt-4o"), 404, "model_not_found"),
        (api.post(CHAT, model=None), 400, "invalid_request"),
        (api.post(CHAT, model="gpt2"), 400, "invalid_request"),
        (api.http.get("/v1/models/gpt-4o"), 404, "model_not_found"),
        (api.http.get("/health?model=gpt-4o"), 404, "model_not_found"),
        (api.http.post("/v1/moderations"), 404, "unknown_url"),
        (api.http.get(CHAT), 405, "method_not_allowed"),
        (api.http.post(CHAT, content=b'{"model": '), 400, "invalid_json"),
        (api.http.post(CHAT, content=b"[]"), 400, "invalid_json"),
        (api.http.post(CHAT), 400, "invalid_json"),
        (api.http.post(CHAT, content=b"x", headers={"content-encoding": "gzip"}), 415, "unsupported_encoding"),
    ):
        assert error_of(response, status)["code"] == code
        assert len(response.headers.get_list("x-request-id")) == 1


def test_the_request_id_in_the_header_is_the_replys(api):
    response = api.post(CHAT)
    assert response.headers["x-request-id"] == response.json()["id"]


def test_models_health_and_the_description_answer(api):
    cards = api.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("smol", 2048), ("gpt2", 1024)]
    assert api.http.head("/health").status_code == httpx.codes.OK == api.http.get("/health?model=gpt2").status_code
    assert {CHAT, MESSAGES, "/tokenize", "/v1/models/{model}"} <= set(api.http.get("/openapi.json").json()["paths"])


def test_the_description_gives_each_replys_media_type(shared_api):
    for path, operations in shared_api.http.get("/openapi.json").json()["paths"].items():
        if "get" in operations and "{" not in path:
            media_type = shared_api.http.get(path).raise_for_status().headers["content-type"].partition(";")[0]
            assert media_type in operations["get"]["responses"]["200"]["content"], path


def test_tokenize_agrees_with_generation_and_detokenize_undoes_it(api):
    tokenized = api.reply("/tokenize", messages=HELLO, return_token_strs=True)
    assert tokenized["tokens"] == prompt_ids(api)
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["token_strs"]), 2048)
    text = " Héllo\n😀 <|im_end|>"
    assert api.reply("/detokenize", tokens=api.reply("/tokenize", prompt=text)["tokens"]) == {"prompt": text}
