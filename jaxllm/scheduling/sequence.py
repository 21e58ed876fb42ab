"""One output of a request, as the scheduler sees it."""

import hashlib
from array import array

from jaxllm.types.request import Request


class Sequence:
    """Its tokens are all that it needs: pages and slot can be taken away and rebuilt."""

    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = index
        self.token_ids = list(request.prompt_token_ids)  # then the committed ones
        self.max_length = len(self.token_ids) + request.max_tokens
        self.num_cached_tokens: int | None = None  # at its first admission
        self._hashes = [hashlib.sha256(repr(request.cache_salt).encode()).digest()]

        # These describe its current stay in a slot.
        self.admission = 0  # numbers the stay; 0 while it has no slot
        self.slot = -1
        self.pages: list[int] = []
        self.num_published_pages = 0
        self.next_chunk_start: int | None = 0  # None once it decodes
        self.max_tokens_in_flight = 0  # the most that uncommitted steps can add
        self.has_drafts = False  # whether its last step leaves guesses on the device

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Names a full page's KV. The chain covers all that shaped it: salt and earlier tokens."""
        for page in range(len(self._hashes) - 1, index + 1):
            tokens = array("i", self.token_ids[page * page_size : (page + 1) * page_size])
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens.tobytes()).digest())
        return self._hashes[index + 1]

    def noise_key(self) -> tuple[int, int]:
        digest = hashlib.sha256(f"{self.request.seed}/{self.index}".encode()).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])
