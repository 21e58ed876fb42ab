"""Tracks which LoRA adapter is in each slot of the devices' bank."""

from collections import Counter

from jaxllm.scheduler.plan import NO_ADAPTER, StepPlan
from jaxllm.scheduler.request import PackedLora


class LoraSlots:
    """Counts references to slots. An adapter with none stays loaded until its slot is needed."""

    def __init__(self, count: int) -> None:
        self._ref_count: Counter[int] = Counter()
        self._idle = dict.fromkeys(range(count))  # least recently used first
        self._digests: list[bytes | None] = [None] * count

    def has_room_for(self, lora: PackedLora | None) -> bool:
        return lora is None or bool(self._idle) or lora.digest in self._digests

    def is_loaded(self, digest: bytes | None) -> bool:
        return digest in self._digests

    def least_held(self) -> bytes | None:
        return self._digests[min(range(len(self._digests)), key=self._ref_count.__getitem__)]

    def take(self, lora: PackedLora | None, plan: StepPlan) -> int:
        if lora is None:
            return NO_ADAPTER
        if lora.digest not in self._digests:
            slot = next(iter(self._idle))
            self._digests[slot] = lora.digest
            plan.adapter_loads.append((slot, lora))
        slot = self._digests.index(lora.digest)
        self.share(slot)
        return slot

    def share(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self._ref_count[slot] += 1
            self._idle.pop(slot, None)

    def release(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self._ref_count[slot] -= 1
            if not self._ref_count[slot]:
                self._idle[slot] = None
