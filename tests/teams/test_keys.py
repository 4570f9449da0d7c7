"""The file of keys, and what a key may do in one ingress."""

from contextlib import closing

import openai
import pytest

from rayllm.config import ServiceConfig
from rayllm.errors import ConfigError, Reason, RequestError
from rayllm.serve.teams.keyring import Keyring
from rayllm.serve.teams.keys import Team, digest, file_keys
from tests.support.api import CHAT, HELLO, MESSAGES, Api, error_of
from tests.support.scripted import ScriptedBackend, listening, load_tokenizer, scripted_app

KEYS = """
plain=
sk-a name=search models=m weight=2.5 requests_per_minute=2  # the search team
sk-b name=ads tokens-per-minute=0.1k
sk-c name=ads
sk-d name=chat max_concurrent_requests=1
"""


def test_a_key_is_no_admin_for_sharing_the_name_of_one():
    assert [team.admin for team in file_keys("a name=x admin=true\nb name=x").values()] == [True, False]


def test_keys_with_one_name_are_one_team():
    keys = file_keys(KEYS)
    assert keys[digest("sk-a")] == Team("@search", "search", models=("m",), weight=2.5, requests_per_minute=2)
    assert keys[digest("sk-b")] == keys[digest("sk-c")] == Team("@ads", "ads", tokens_per_minute=100)
    assert keys[digest("plain=")] == Team(keys[digest("plain=")].tenant)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a secret=", "only by these"),
        ("secret weight=2", "needs a `name=`"),
        ("admin=true", "no key on line 2"),
        ("name=a secret", "no key on line 2"),
        ("a name=a weight=secret", "`weight` on line 2"),
        ("a name=a weight=0", "`weight` on line 2"),
        ("a name=a models=", "`models` on line 2"),
        ("a name=secret!", "`name` on line 2"),
        ("a name=a name=secret", "once each"),
        ("first name=secret", "under another name"),
        ("a name=one weight=3", "differs from an earlier line"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_never_quoted(line, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        file_keys(f"first name=one weight=2\n{line}")
    assert "secret" not in str(refusal.value)


def test_a_change_counts_once_it_has_settled_and_a_broken_file_changes_nothing(tmp_path):
    (path := tmp_path / "keys").write_text("old")
    keyring = Keyring(ServiceConfig((), api_keys_file=str(path)))

    def after(text, looks=2):
        path.unlink() if text is None else path.write_text(text)
        for _ in range(looks):
            keyring.reload()
        return list(keyring.keys), bool(keyring.problem)

    assert after("ne", looks=1) == ([digest("old")], False)
    assert after("new") == ([digest("new")], False)
    assert after("") == after(None) == after("newer oops") == ([digest("new")], True)
    assert after("newer") == ([digest("newer")], False)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    backend = ScriptedBackend(load_tokenizer())
    with listening(scripted_app({"m": backend, "other": backend}, api_keys_file=str(tmp_path / "keys"))) as url:
        yield lambda key, model="m": closing(Api(url, model, key)), backend


def test_a_key_sees_and_uses_only_its_models_at_its_weight(served):
    client, backend = served
    with client("sk-a") as api:
        assert [each.id for each in api.openai.models.list()] == ["m"]
        for path in CHAT, MESSAGES, "/tokenize":
            assert api.post(path, model="other", prompt="a").status_code == 403
        assert "other" not in api.refusal(CHAT, 404, model="absent")["message"]
        assert api.text(CHAT, model=None)
    assert (backend.requests[0].tenant, backend.requests[0].weight) == ("@search", 2.5)


def test_past_a_limit_is_a_429_with_openais_headers(served):
    client, backend = served
    with client("sk-a") as api:
        assert [api.post(CHAT).headers["x-ratelimit-remaining-requests"] for _ in range(2)] == ["1", "0"]
        with pytest.raises(openai.RateLimitError, match="`requests_per_minute` of 2") as refusal:
            api.openai.chat.completions.create(model="m", messages=HELLO, stream=True)
    headers = refusal.value.response.headers
    assert (refusal.value.code, headers["x-ratelimit-limit-requests"]) == ("rate_limit_exceeded", "2")
    assert 50 < int(headers["retry-after"]) <= 61
    assert 50 < int(headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 61
    assert len(backend.requests) == 2


def test_tokens_are_charged_as_used_and_not_for_what_the_engine_refused(served):
    client, backend = served
    with client("sk-b") as first, client("sk-c") as second:
        backend.says(refusal=RequestError("Busy.", Reason.OVERLOADED))
        assert {first.refusal(CHAT, 429)["code"] for _ in range(4)} == {"overloaded"}
        backend.says("Hi")
        used = first.reply(CHAT, max_tokens=1000)["usage"]["total_tokens"]
        assert second.post(CHAT, max_tokens=2).headers["x-ratelimit-remaining-tokens"] == str(100 - 2 * used)
        never = first.post(CHAT, messages=HELLO * 20)
        assert ("Shorten it" in error_of(never, 429)["message"], never.headers["x-should-retry"]) == (True, "false")
        assert "has reached its `tokens_per_minute`" in first.refusal(CHAT, 429)["message"]


def test_a_place_is_held_until_the_request_ends_however_it_ends(served):
    client, backend = served
    with client("sk-d") as api:
        backend.says("Hello", 60.0)
        with api.stream(CHAT):
            assert "max_concurrent_requests" in api.refusal(CHAT, 429)["message"]
        backend.says("Hello")
        assert [api.text(CHAT) for _ in range(3)] == ["Hello"] * 3
