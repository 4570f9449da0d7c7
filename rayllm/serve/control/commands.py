"""An admin's commands on their way to replicas. Each goes with the answers to heartbeats until it is done."""

import secrets
from collections import deque

from rayllm.protocol.health import Command

Issued = tuple[str, Command]  # with its id


class Commands:
    def __init__(self) -> None:
        self._pending: dict[str, deque[Issued]] = {}  # by replica

    def issue(self, replica: str, command: Command) -> Issued:
        self._pending.setdefault(replica, deque()).append(issued := (secrets.token_hex(8), command))
        return issued

    def is_pending(self, replica: str, issued: Issued) -> bool:
        return issued in self._pending.get(replica, ())

    def leaving(self, replica: str) -> bool:
        return any(command in ("drain", "restart") for _, command in self._pending.get(replica, ()))

    def acknowledge(self, replica: str, done: str) -> Command | None:
        """The command that this finishes, if any."""
        pending = self._pending.get(replica)
        return pending.popleft()[1] if pending and pending[0][0] == done else None

    def next(self, replica: str) -> Issued | None:
        return next(iter(self._pending.get(replica, ())), None)

    def keep_only(self, replicas: set[str]) -> None:
        self._pending = {replica: each for replica, each in self._pending.items() if replica in replicas and each}
