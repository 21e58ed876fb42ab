"""The layers of experts that are timed, and how their tokens are routed. It needs only NumPy."""

from dataclasses import dataclass

import numpy as np

TOKENS = 1, 8, 64, 256, 2048, 8192
LAYERS, COPIES = 8, 2  # in one timed program. They take the copies of the weights in turn
_EXPONENT = 1.01


@dataclass(frozen=True)
class Work:
    num_experts: int
    top_k: int
    hidden_size: int
    ffn_size: int
    weights: str
    # Microseconds on one H100 for each of `TOKENS`: the best of vLLM 0.24, SGLang 0.5.14 and
    # TensorRT-LLM 1.3, as NVIDIA measured them for its aiconfigurator project.
    published: tuple[int, ...]
    activation: str = "silu"

    def logits(self, num_tokens: int) -> np.ndarray:
        """Returns a router's logits, `[LAYERS, tokens, experts]`, that load experts unevenly."""
        rng = np.random.default_rng(num_tokens)
        logits = rng.random((LAYERS, num_tokens, self.num_experts), np.float32)
        for layer in logits:
            pairs = np.repeat(rng.permutation(self.num_experts), self._loads(num_tokens, rng))
            np.put_along_axis(layer, pairs.reshape(self.top_k, -1).T, 2, axis=1)
        return logits

    def experts_touched(self, num_tokens: int) -> float:
        return float((self.logits(num_tokens) > 1).any(1).sum(1).mean())

    def _loads(self, num_tokens: int, rng: np.random.Generator) -> np.ndarray:
        """Draws each expert's number of tokens from a power law, as for the published times."""
        num_pairs, power = num_tokens * self.top_k, 1 - _EXPONENT
        low, high = (1, 0.8 * num_tokens) if num_pairs > self.num_experts else (0.01, 2)
        drawn = rng.uniform(high**power, low**power, self.num_experts) ** (1 / power)
        loads = np.sort(np.rint(drawn / drawn.sum() * num_pairs).astype(int).clip(0, num_tokens))
        loads = loads[::-1].copy()
        while missing := num_pairs - loads.sum():
            room = np.flatnonzero(loads < num_tokens if missing > 0 else loads > 0)
            loads[room[: abs(missing)]] += np.sign(missing)
        return loads


WORK = {
    "Qwen3-30B, bf16": Work(128, 8, 2048, 768, "bf16", (42, 170, 384, 446, 632, 1514)),
    "Qwen3-30B, block FP8": Work(128, 8, 2048, 768, "block fp8", (28, 108, 218, 250, 472, 1372)),
    "Qwen3.5-35B, bf16": Work(256, 8, 2048, 512, "bf16", (39, 158, 424, 506, 725, 1354)),
    "Qwen3.5-35B, block FP8": Work(256, 8, 2048, 512, "block fp8", (24, 94, 237, 275, 462, 1134)),
    "Gemma 4 26B, bf16": Work(128, 8, 2816, 704, "bf16", (53, 215, 471, 549, 828, 2079), "gelu"),
    "gpt-oss-20b, MXFP4": Work(32, 4, 2880, 2880, "mxfp4", (60, 127, 232, 356, 1007, 3087), "oss"),
    "gpt-oss-120b, MXFP4": Work(
        128, 4, 2880, 2880, "mxfp4", (63, 200, 530, 720, 1689, 3968), "oss"
    ),
    "Mixtral, FP8": Work(8, 2, 4096, 14336, "fp8", (141, 478, 511, 632, 1335, 4228)),
}
