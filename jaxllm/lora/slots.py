"""Which LoRA adapters are in the devices' bank."""

from collections import Counter

from jaxllm.scheduler.plan import NO_ADAPTER, StepPlan
from jaxllm.scheduler.request import PackedLora


class LoraSlots:
    """An adapter that no sequence holds stays until its place is needed."""

    def __init__(self, count: int) -> None:
        self._ref_count: Counter[int] = Counter()
        self._idle = dict.fromkeys(range(count))  # least recently used first
        self._digests: list[bytes | None] = [None] * count

    def has_room_for(self, lora: PackedLora | None) -> bool:
        return lora is None or bool(self._idle) or lora.digest in self._digests

    def least_held(self) -> bytes | None:
        return self._digests[min(range(len(self._digests)), key=self._ref_count.__getitem__)]

    def take(self, lora: PackedLora | None, plan: StepPlan) -> int:
        if lora is None:
            return NO_ADAPTER
        if lora.digest not in self._digests:
            place = next(iter(self._idle))
            self._digests[place] = lora.digest
            plan.adapter_loads.append((place, lora))
        place = self._digests.index(lora.digest)
        self.share(place)
        return place

    def share(self, place: int) -> None:
        if place != NO_ADAPTER:
            self._ref_count[place] += 1
            self._idle.pop(place, None)

    def release(self, place: int) -> None:
        if place != NO_ADAPTER:
            self._ref_count[place] -= 1
            if not self._ref_count[place]:
                self._idle[place] = None
