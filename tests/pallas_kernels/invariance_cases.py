"""The same tokens in batches of many kinds. Under batch invariance, all give the same bits."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner.fixed_order import in_fixed_order
from pallas_kernels import float8, lora
from pallas_kernels.delta_rule import Commits, StatePlan, Updates, commit, delta_rule
from pallas_kernels.epilogue import Epilogue, Norm, fused_epilogue
from pallas_kernels.experts import run_experts
from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.matmul import MatmulInput, SplitKOutput, matmul
from pallas_kernels.paged_attention import RaggedBatch, paged_attention, plan_attention
from pallas_kernels.tree_mask import ancestor_bits
from tests.pallas_kernels.delta_cases import Delta
from tests.pallas_kernels.expert_cases import GPT_OSS, Experts
from tests.pallas_kernels.lora_cases import Lora
from tests.pallas_kernels.matmul_cases import Matmul

# Nodes 0, 2, 5 and 7 of this tree hold the four tokens that every batch has.
PARENTS, DEPTHS, PATH = [-1, 0, 0, 1, 2, 2, 3, 5], [0, 1, 1, 2, 2, 2, 3, 3], [0, 2, 5, 7]


class Case:
    def batches(self, target):
        """Yields a function and its arguments for each batch."""
        raise NotImplementedError

    def run(self, target):
        """Has a row for each batch, and last one from the reference's usual order."""
        target, rows = replace(target, is_batch_invariant=True), []
        for function, arguments in self.batches(target):
            rows.append(jax.jit(in_fixed_order(function, target))(*arguments))
        function, arguments = next(self.batches(type(target)()))
        return np.array([*rows, jax.jit(function)(*arguments)], float).reshape(len(rows) + 1, -1)

    def check(self, result):
        *rows, usual = result
        assert [np.array_equal(row, rows[0]) for row in rows] == [True] * len(rows)
        assert np.linalg.norm(rows[0] - usual) < 0.05 * np.linalg.norm(usual)


@dataclass(frozen=True)
class Attention(Case):
    """The four tokens lie on both sides of a segment's edge."""

    past: int = 510
    group: int = 2
    head_dim: int = 32
    page_size: int = 64
    window: int | None = None
    has_sinks: bool = False
    softcap: float | None = None
    latent_size: int = 0
    is_fp8: bool = False
    dtype: str = "float16"
    chunks: tuple = (4, 23)

    def batches(self, target):
        rng, past, dtype = np.random.default_rng(0), self.past, jnp.dtype(self.dtype)
        num_pages = (past + 8) // self.page_size + 1
        size = num_pages * self.page_size
        kv = rng.standard_normal((size, 1, 2, self.head_dim)).astype(dtype)
        q_size = self.head_dim * (2 if self.latent_size else 1)
        q = rng.standard_normal((size, 1, self.group, q_size)).astype(dtype)
        sinks = rng.standard_normal(self.group).astype(dtype) if self.has_sinks else None

        def batch(rows, positions, wanted, multiprocessors, stored=slice(None)):
            def attend(q, pool, batch):
                pool = float8.to_bits(pool) if self.is_fp8 else pool
                plan = plan_attention(
                    batch,
                    num_tokens=len(q),
                    group=self.group,
                    head_dim=self.latent_size or self.head_dim,
                    page_size=self.page_size,
                    target=replace(target, num_multiprocessors=multiprocessors),
                    is_fp8=self.is_fp8,
                )
                layer = CacheLayer(jnp.int32(0), jnp.int32(0))
                variant = self.window, self.softcap, sinks, self.latent_size
                return paged_attention(q, pool, layer, plan, *variant)[np.array(wanted)]

            pasts, counts, is_tree = np.transpose(rows)
            nodes = len(PARENTS) if is_tree.any() else 1
            tree = ancestor_bits(PARENTS[:nodes]), DEPTHS[:nodes]
            fields = 0 * pasts, counts, pasts, is_tree, [[range(num_pages)]], *tree
            return attend, (q[positions], kv[None, stored], RaggedBatch(*map(np.int32, fields)))

        own, as_tree = list(range(past, past + 4)), np.arange(size)
        as_tree[past : past + 8] = [own[PATH.index(n)] if n in PATH else n for n in range(8)]
        for multiprocessors in 1, 7, 132:
            yield batch([(at, 1, False) for at in own], own, range(4), multiprocessors)
        for multiprocessors in 1, 132:
            nodes = as_tree[past : past + 8]
            yield batch([(past, 8, True)], nodes, PATH, multiprocessors, as_tree)
        for count in self.chunks:
            positions = list(range(past + 4 - count, past + 4))
            rows = [(positions[0], count - 1, False), (positions[-1], 1, False)]
            yield batch(rows, positions, range(count - 4, count), 132 if count % 2 else 1)


@dataclass(frozen=True)
class Products(Case):
    """The sums are float32, since 16 bits would hide most changes of their order."""

    case: Matmul
    sizes: tuple = (1, 40, 130)

    def batches(self, target):
        x, weight, _ = replace(self.case, tokens=max(self.sizes)).arguments

        def last_row(x, weight):
            scale = jnp.ones(len(x)) if self.case.kind == "fp8 both" else None
            output = matmul(MatmulInput(x, scale), weight, jnp.float32, target)
            return output.total()[-1]

        return ((last_row, (x[-size:], weight)) for size in self.sizes)


@dataclass(frozen=True)
class OneTokensExperts(Case):
    case: Experts
    sizes: tuple = (1, 9, 60)

    def batches(self, target):
        def first_row(size, x, choice, *matmuls):
            gate_up, down = (
                m._replace(lora=m.lora and m.lora._replace(slot=m.lora.slot[:size]))
                for m in matmuls
            )
            choice = jax.tree.map(lambda array: array[:size], choice)
            return run_experts(x[:size], choice, gate_up, self.case.glu, down, target).total()[0]

        arguments = replace(self.case, tokens=max(self.sizes)).arguments()
        return ((lambda *a, size=size: first_row(size, *a), arguments) for size in self.sizes)


@dataclass(frozen=True)
class Adapters(Case):
    """The last batch has the adapter in another slot, of a bank with a higher rank."""

    case: Lora
    sizes: tuple = (1, 40, 300)

    def batches(self, target):
        def first_row(x, a, b, slot):
            operands = lora.Lora(x, a, b, jnp.int32(1), slot)
            return lora.expand(lora.shrink(operands, target), operands, target)[0]

        x, a, b, slot = replace(self.case, tokens=max(self.sizes)).arguments()
        slot[0] = 2
        yield from ((first_row, (x[:size], a, b, slot[:size])) for size in self.sizes)
        a, b = (np.pad(f[:, 2:3], [(0, 48 * (i == 2)) for i in range(f.ndim)]) for f in (a, b))
        yield first_row, (x[:1], a, b, 0 * slot[:1])


@dataclass(frozen=True)
class Norms(Case):
    """A neighbour's LoRA gives the row a term of zeros."""

    width: int = 2500
    dtype: str = "float16"
    sizes: tuple = (1, 5)

    def batches(self, target):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x, residual = rng.standard_normal((2, max(self.sizes), self.width)).astype(dtype)

        def first_row(x, residual, term):
            norm = Norm(residual[0], 1e-6)
            steps = Epilogue(post_norm=norm, residual=residual, norm=norm)
            own = replace(target, num_multiprocessors=2)
            return fused_epilogue(replace(SplitKOutput.of(x), lora=term), steps, own)[0].values[0]

        for size in self.sizes:
            for term in None, np.zeros_like(x[:size]):
                yield first_row, (x[:size], residual[:size], term)


@dataclass(frozen=True)
class Recurrence(Case):
    """Gives four tokens' outputs and the state after them: as decodes, a chunk and a tree."""

    case: Delta

    def batches(self, target):
        inputs, states = self.case.inputs(8), self.case.arguments()[1]
        log = Updates(*(np.zeros((2, *x.shape), "f") for x in (inputs.k, inputs.v, inputs.beta)))

        def step(states, tokens, paths, is_chunk=False):
            count, destinations = len(tokens), np.zeros((2, len(tokens)))
            destinations[0, -1] = is_chunk or count == 1
            rows, chunks = [[0], [count], [3]], [1 - is_chunk, 1]
            fields = [1] * count, destinations, paths, [count * (1 - is_chunk)], rows, chunks
            plan = StatePlan(*map(jnp.int32, map(np.array, fields)), 16)
            own = jax.tree.map(lambda x: jnp.asarray(x[tokens]), inputs)
            return delta_rule(
                own, states, jax.tree.map(jnp.asarray, log), jnp.int32(1), plan, target
            )

        def joined(out, states):
            return jnp.concatenate([out.ravel().astype(jnp.float32), states[1, 1].ravel()])

        def decodes(states):
            outputs = []
            for token in PATH:
                out, states, _ = step(states, [token], [[0]])
                outputs.append(out)
            return joined(jnp.stack(outputs), states)

        def tree(states):
            paths = [[0]]
            for node in range(1, 8):
                paths.append([*paths[PARENTS[node]], node])
            out, states, logged = step(states, list(range(8)), [(p + [-1] * 3)[:4] for p in paths])
            commits = Commits(*(jnp.int32(np.array(x)) for x in ([1], [PATH], [[0] * 4])))
            return joined(out[np.array(PATH)], commit(states, logged, commits, target))

        def chunk(states):
            return joined(*step(states, PATH, [[-1]], is_chunk=True)[:2])

        return ((function, (states,)) for function in (decodes, chunk, tree))


_HALF = {"dtype": "float16"}
INVARIANCE_CASES = {
    "attention": Attention(),
    "attention, window, sinks, odd pages": Attention(
        2558, page_size=5, window=330, has_sinks=True, chunks=(23,)
    ),
    "matmul": Products(Matmul("plain", inputs=600, **_HALF)),
    "matmul, int4": Products(Matmul("int4", group=64, **_HALF)),
    "experts": OneTokensExperts(Experts(has_bias=True, has_lora=True, **_HALF)),
    "LoRA": Adapters(Lora(inputs=1600)),
    "norms": Norms(),
    "recurrence": Recurrence(Delta(**_HALF)),
}

_WIDE = {"dtype": "bfloat16"}
_ALL_TILES = 1, 16, 64, 128, 256, 384, 512, 1024
_LONG = _WIDE | {"past": 4094, "chunks": (4, 23, 200, 301)}
_EXPERTS = Experts(hidden=1024, width=384, experts=8, **_WIDE)
# These have real sizes, and among them every tile of `batch_invariant.toml`.
GPU_INVARIANCE_CASES = {
    "Llama's attention": Attention(group=4, head_dim=128, **_LONG),
    "SmolLM2's attention": Attention(group=3, head_dim=64, **_LONG),
    "FP8 attention": Attention(group=4, head_dim=128, is_fp8=True, **_LONG),
    "Gemma's attention": Attention(head_dim=256, window=1024, softcap=50, **_LONG),
    "latent attention": Attention(group=16, head_dim=288, latent_size=512, **_LONG),
    "Llama's norms": Norms(4096, **_WIDE),
    "Llama's LoRA": Adapters(Lora(inputs=4096, width=1024, **_WIDE)),
    "Qwen's recurrence": Recurrence(Delta(128, 128, 4, 3, **_WIDE)),
}
GPU_INVARIANCE_CASES |= {
    f"{kind} matmul, {outputs} outputs": Products(
        Matmul(kind, outputs=outputs, inputs=2048, group=group, **_WIDE), _ALL_TILES
    )
    for kind, group, outputs in [
        *(("plain", 0, outputs) for outputs in (1024, 6144, 9216)),
        *(("fp8 both", 0, 1024), ("fp8", 128, 1024), ("int8", 0, 1024), ("int4", 64, 1024)),
    ]
}
GPU_INVARIANCE_CASES |= {
    f"{name} experts": OneTokensExperts(replace(_EXPERTS, **changes), (1, 8, 64, 200, 1500))
    for name, changes in {
        "bfloat16": {},
        "FP8 block": {"kind": "fp8 both", "group": 128},
        "FP8": {"kind": "fp8 both"},
        "MXFP4": {"kind": "mxfp4", "hidden": 1120, "glu": GPT_OSS, "has_bias": True},
    }.items()
}
