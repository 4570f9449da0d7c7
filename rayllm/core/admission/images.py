"""What the images of admitted requests cost before their prompts can start: memory here, and the workers' time."""

from collections.abc import Callable

from rayllm.core.sequence import Sequence
from rayllm.protocol.request import Request

MAX_HELD_BYTES = 2 << 30  # of the files, which a request keeps until it ends
_MEMORY = 0.9


class ImageCosts:
    def __init__(self) -> None:
        self._open: dict[str, list[Sequence]] = {}  # of requests with images
        self._seconds = self._tokens = 0.0

    def add(self, arrivals: list[Sequence]) -> None:
        if arrivals[0].request.images:
            self._open[arrivals[0].request.id] = arrivals

    def forget(self, request_id: str) -> None:
        self._open.pop(request_id, None)

    def observe(self, tokens: int, elapsed_s: float) -> None:
        if tokens:
            self._seconds, self._tokens = self._seconds * _MEMORY + elapsed_s, self._tokens * _MEMORY + tokens

    def has_room(self, arrival: Request) -> bool:
        if not (arrival.images and self._open):
            return True
        requests = (arrival, *(own[0].request for own in self._open.values()))
        return sum(len(image.data) for each in requests for image in each.images) <= MAX_HELD_BYTES

    def backlog_s(self, arrival: Request, is_encoded: Callable[[str], bool]) -> float:
        """To encode the images of the requests that have no output yet, with the arrival's."""
        requests = (arrival, *(own[0].request for own in self._open.values() if not own[0].has_output))
        due = {image.key: image.tokens for each in requests for image in each.images if not is_encoded(image.key)}
        return sum(due.values()) * self._seconds / (self._tokens or 1)
