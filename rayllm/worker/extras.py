"""What a model may have beside its layers: slots for adapters, a vision tower, and a pooler."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from rayllm.errors import ConfigError
from rayllm.models.interface import VisionEncoder
from rayllm.models.lora.slots import AdapterSlots, HostAdapter
from rayllm.models.pooler import Pooler
from rayllm.protocol.step import Prefetch, Prefetched
from rayllm.vision import Vision
from rayllm.worker.prefetch import Prefetcher


class Extras:
    def __init__(
        self,
        slots: AdapterSlots | None = None,
        vision: Vision | None = None,
        tower: VisionEncoder | None = None,
        pooler: Pooler | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.slots, self.vision, self.tower, self.pooler = slots, vision, tower, pooler
        self.adapters = Prefetcher[HostAdapter]("an adapter", tick)
        self.encodings = Prefetcher[Tensor]("an image", self._tick_if_encoding)
        self._tick, self._epoch, self._modules_run = tick, 0, 0

    def prefetch(self, order: Prefetch, report: Callable[[Prefetched], None]) -> None:
        for prefetcher in self.adapters, self.encodings:
            prefetcher.drop(order.drop if order.epoch == self._epoch else prefetcher.keys)
        self._epoch = order.epoch
        for adapter in order.adapters:
            assert self.slots is not None
            self.adapters.start(adapter.key, partial(self.slots.read, adapter), report)
        for image in order.images:
            self.encodings.start(image.key, partial(self._encode, image.data), report)

    def close(self) -> None:
        self.adapters.close()
        self.encodings.close()

    def _encode(self, data: bytes) -> Tensor:
        if self.tower is None:
            raise ConfigError("this replica could not load its vision tower, and /status says why")
        return self.tower.encode(data)

    def _tick_if_encoding(self) -> None:
        if self.tower and self.tower.modules_run > self._modules_run:
            self._modules_run = self.tower.modules_run
            self._tick()
