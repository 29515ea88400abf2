"""The shape of every model: an embedding; in each layer a token mixer and an FFN; and a head."""

from collections.abc import Callable, Iterator

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.expert_cache import ExpertCache
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Embed, Gather, Matmul
from ds4serve.models.blocks.residual import Residual
from ds4serve.models.builder import Block, Builder, Flow
from ds4serve.models.drafters.proposer import Proposer


class Layers:
    """From the embedding in the residual to the head's input. A drafter may have its own."""

    def __init__(self, b: Builder, residual: Residual, layer: Callable[[int], tuple[Block, Block]]) -> None:
        self._residual, self._blocks = residual, []
        for index in range(b.keys.layers):
            b.layer = index
            self._blocks += [
                (residual.reader(role), block) for role, block in zip(("attn", "ffn"), layer(index), strict=True)
            ]
        b.layer = None
        self._read_output = residual.reader("output")
        self.x, self.exact = b.operand("x", b.width), b.activation("exact x", b.width)

    def ops(self, rows: Rows, experts: ExpertCache, proposer: Proposer | None = None) -> Iterator[Op]:
        """Leaves the result in `x`. A `proposer` taps each layer, and gets the result in `exact` too."""
        n, residual = rows.count, self._residual
        x, exact, out = self.x(n), self.exact(n), residual.block_output(n)
        for index, (read, block) in enumerate(self._blocks):
            flow = Flow(rows, experts, x, exact if block.needs_exact else None, out, residual.scale, residual.adds)
            yield from read(rows, x, flow.exact)
            yield from proposer.tap(index // 2, rows) if proposer and index % 2 == 0 else ()
            yield from block.ops(flow)
        yield from self._read_output(rows, x, exact if proposer else None)
        yield from proposer.tap(len(self._blocks) // 2, rows) if proposer else ()


class Decoder:
    def __init__(
        self,
        b: Builder,
        residual: Residual,
        layer: Callable[[int], tuple[Block, Block]],
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        may_tie: bool = True,  # without a tensor for the head, the embedding serves
    ) -> None:
        self._residual, self._embedding_scale, self._logit_scale = residual, embedding_scale, logit_scale
        self.embedding = b.device.embedding(b.tensor("token_embd", b.vocabulary, b.width))
        self._layers = Layers(b, residual, layer)
        self.output = b.matrix(b.width, {"token_embd" if may_tie and not b.has("output") else "output": b.vocabulary})
        self.x, self.exact = self._layers.x, self._layers.exact
        self._picked = b.device.operand(b.memory.logit_rows, b.width)
        self.logits = b.device.buffer((b.memory.logit_rows, b.vocabulary))
        self.layers = b.keys.layers
        self.activations: list[Buffer] = []  # whatever passes from one layer to the next is in these
        self.proposer: Proposer | None = None  # a trained drafter, which is built after the model

    def forward(self, rows: Rows, experts: ExpertCache) -> Iterator[Op]:
        """All layers."""
        yield Embed(self.embedding, rows.tokens, self._residual.state(rows.count), self._embedding_scale)
        yield from self._layers.ops(rows, experts, self.proposer)

    def head(self, rows: Rows, picks: Buffer) -> Iterator[Op]:
        """Fills the first rows of `logits`, for some rows of the last `forward`. It may be repeated for other picks."""
        picked = self._picked[: len(picks)]
        yield Gather(self.x(rows.count), picks, picked)
        yield Matmul(self.output, picked, self.logits[: len(picks)], self._logit_scale)
