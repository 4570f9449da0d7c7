import re
from contextlib import closing

import httpx
import pytest

from rayllm.config import ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve.teams.keys import digest, load_api_keys
from tests.support.api import CHAT, HELLO, Api, error_of
from tests.support.scripted import listening, scripted_app

ORIGIN = "https://app.example"


@pytest.fixture
def guarded(monkeypatch, backend):
    monkeypatch.setenv("RAYLLM_API_KEYS", "first, second")
    app = scripted_app({"m": backend}, allowed_origins=(ORIGIN + "/",))
    with listening(app) as url, closing(Api(url, "m", "second")) as api:
        yield api


def test_every_route_but_health_needs_a_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        for path in [*paths.keys() - {"/health"}, "/unknown"]:
            for method in ("GET", "POST"):
                assert error_of(stranger.request(method, path), 401)["type"] == "authentication_error"
        assert stranger.get("/health").status_code == 200
        for wrong in (b"Bearer", b"Bearer firs", b"Bearer first,second", b"Basic first", b"first", b"Bearer \xff"):
            assert stranger.get("/status", headers={b"authorization": wrong}).status_code == 401
        assert stranger.get("/status", headers={"authorization": "bearer first"}).status_code == 200


def test_both_sdks_can_present_a_key(guarded):
    assert guarded.openai.chat.completions.create(model="m", messages=HELLO).choices[0].message.content
    assert guarded.anthropic.messages.create(model="m", messages=HELLO, max_tokens=5).content[0].text


def test_the_tenant_is_the_key_that_matched_and_nothing_else_that_a_client_sent(guarded, scripted, backend):
    for headers in (
        {"authorization": "Bearer first"},
        {"authorization": "Bearer made-up", "x-api-key": "first"},
        {"authorization": "Bearer second"},
    ):
        guarded.http.post(CHAT, content=guarded.body(CHAT, user="ann", tenant="ann"), headers=headers)
    scripted.http.post(CHAT, content=scripted.body(CHAT), headers={"authorization": "Bearer first"})
    first, first_again, second, unguarded = (request.tenant for request in backend.requests)
    assert first == first_again != second
    assert all(re.fullmatch("[0-9a-f]{16}", tenant) for tenant in (first, second))
    assert unguarded == ""


def test_only_configured_origins_get_cors(guarded):
    def asks(origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return httpx.options(guarded.url + CHAT, headers={"origin": origin} | asking, trust_env=False)

    assert asks(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in asks("https://other.example").headers
    refused = guarded.http.post(CHAT, content="{}", headers={"origin": ORIGIN, "content-type": "text/plain"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (400, ORIGIN)


def test_keys_come_from_the_environment_and_a_file(monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("# the team\nb\n\n  c \r\n")
    monkeypatch.delenv("RAYLLM_API_KEYS", raising=False)
    assert load_api_keys(ServiceConfig(())) == {}
    monkeypatch.setenv("RAYLLM_API_KEYS", "a,b")
    assert list(load_api_keys(ServiceConfig((), api_keys_file=str(tmp_path / "keys")))) == [*map(digest, "abc")]


@pytest.mark.parametrize(("content", "cause"), [(None, "Cannot read"), ("# none\n", "no key"), ("a secret", "a space")])
def test_an_unusable_key_file_stops_start_up_without_showing_a_key(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "keys").write_text(content)
    with pytest.raises(ConfigError, match=cause) as refusal:
        load_api_keys(ServiceConfig((), api_keys_file=str(tmp_path / "keys")))
    assert "secret" not in str(refusal.value)
