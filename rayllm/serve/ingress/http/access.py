"""Who may call: API keys, and the guard against requests that other sites make a browser send."""

from collections.abc import Sequence

from starlette.datastructures import Headers

from rayllm.errors import RequestError
from rayllm.serve.teams.keyring import Keyring
from rayllm.serve.teams.keys import Team, digest

_ANYONE = Team()


class Access:
    """Without a `keyring`, or with no key on it, the API is open."""

    def __init__(self, keyring: Keyring | None = None, origins: Sequence[str] = ()) -> None:
        self.keyring = keyring
        self.origins = [origin.rstrip("/").lower() for origin in origins]

    def check_key(self, headers: Headers) -> Team:
        if not (keys := self.keyring and self.keyring.keys):
            return _ANYONE
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Only digests are compared, so the time taken says nothing about the keys.
        for offered in token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            if team := keys.get(digest(offered)):
                return team
        problem = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise RequestError(problem, code="invalid_api_key")

    def check_admin(self, team: Team) -> None:
        if not team.admin:
            problem = "This route needs an admin key: one with `admin=true` in `api_keys_file`."
            raise RequestError(problem, code="admin_key_required")

    def check_origin(self, headers: Headers) -> None:
        """A browser asks before it sends JSON to another origin, but it sends forms and plain text unasked."""
        origin = headers.get("origin")
        if origin is None or headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json":
            return
        own = origin.partition("://")[2].lower() == headers.get("host", "?").lower()
        if not own and "*" not in self.origins and origin.lower() not in self.origins:
            problem = "A request from another web origin must be application/json, and be in `allowed_origins`."
            raise RequestError(problem, code="origin_not_allowed")
