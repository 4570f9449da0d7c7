"""The keys in force in one ingress, which follow the file as it changes."""

import json
import logging
from dataclasses import asdict

from rayllm.config import ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve import ray_compat
from rayllm.serve.teams.keys import Keys, Team, environment_keys, file_keys, read_key_file

logger = logging.getLogger(__name__)

POLL_S = 0.5


class Keyring:
    """Its calls can block. With an `application`, the last good file's digests are kept in Ray's key-value store,
    so that an ingress can start while the file is broken.
    """

    def __init__(self, config: ServiceConfig, application: str = "") -> None:
        self.problem: str | None = None  # with the file as it is now
        self._path = config.api_keys_file
        self._shared = application and f"keys:{json.dumps([application, self._path])}"
        self._fixed = self.keys = environment_keys()
        self._read = self._applied = self._look()
        try:
            self._apply(self._read)
        except ConfigError as error:
            if not self._take_shared():
                raise
            self._complain(error)

    @property
    def has_admin(self) -> bool:
        return any(team.admin for team in self.keys.values())

    def reload(self) -> None:
        """A change counts once two calls in a row have seen it, since an editor may be halfway through writing."""
        before, self._read = self._read, self._look()
        if self._read == before != self._applied:
            self._applied = self._read
            try:
                self._apply(self._read)
            except ConfigError as error:
                self._complain(error)
            else:
                logger.info("`api_keys_file` has changed. Keys in force: %d.", len(self.keys))
        if self.problem:
            self._take_shared()  # another node may have a good file

    def _take_shared(self) -> bool:
        if kept := self._shared and ray_compat.read_shared(self._shared):
            self.keys = self._fixed | _decoded(kept)
        return bool(kept)

    def _look(self) -> tuple[str, str]:
        """The file's text, or why it cannot be read."""
        try:
            return read_key_file(self._path) if self._path else "", ""
        except ConfigError as error:
            return "", str(error)

    def _apply(self, read: tuple[str, str]) -> None:
        text, problem = read
        if problem:
            raise ConfigError(problem)
        if self._path:
            keys = file_keys(text)
            self.keys, self.problem = self._fixed | keys, None
            if self._shared:
                ray_compat.write_shared(self._shared, json.dumps({key: asdict(team) for key, team in keys.items()}))

    def _complain(self, error: ConfigError) -> None:
        self.problem = f"{error} The earlier keys stay in force."
        logger.error("%s", self.problem)


def _decoded(kept: bytes) -> Keys:
    return {key: Team(**team | {"models": tuple(team["models"])}) for key, team in json.loads(kept).items()}
