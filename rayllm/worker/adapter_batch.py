"""Which adapter each row uses, and which is in each slot."""

import numpy as np

from rayllm.models.lora.slots import AdapterSlots, HostAdapter
from rayllm.protocol.step import SchedulerOutput
from rayllm.worker.input_batch import Spans
from rayllm.worker.prefetch import Prefetcher, Unavailable


class AdapterBatch:
    def __init__(self, slots: AdapterSlots, adapters: Prefetcher[HostAdapter], rows: int) -> None:
        self._slots, self._adapters = slots, adapters
        self._slot_of_row = np.full(rows, -1, np.int32)
        self._installed: dict[int, str] = {}

    def apply(self, step: SchedulerOutput, spans: Spans) -> dict[int, str]:
        """Returns why any rows must fail."""
        failures = {}
        for admission in step.admissions:
            key, slot = admission.adapter or ("", -1)
            self._slot_of_row[admission.row] = slot
            if key and self._installed.get(slot) != key:
                self._installed.pop(slot, None)
                try:
                    self._slots.install(slot, self._adapters.get(key))
                    self._installed[slot] = key
                except Unavailable as error:
                    self._slots.install(slot, None)
                    failures[admission.row] = str(error)
        self._slots.select(self._slot_of_row[spans.rows].repeat(spans.ends - spans.starts))
        return failures
