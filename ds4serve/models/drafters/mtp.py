"""Multi-token prediction (MTP; the DeepSeek-V3 report): one more layer, which guesses the token after the next.

Its input at a position is that token's embedding, and the model's last hidden state of one position earlier. So its KV
depends only on the tokens so far, as a shared page requires. For further drafts it takes its own hidden state.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Embed, Gather, Matmul, Norm, RmsNorm
from ds4serve.devices.ops.drafting import Delay, SumParts
from ds4serve.models.blocks.indexer import TrialKeys
from ds4serve.models.blocks.residual import Residual
from ds4serve.models.builder import Block, Builder, Flow
from ds4serve.models.decoder import Decoder
from ds4serve.models.drafters.proposer import Stage


class MtpAttention(Protocol):
    def store(self, rows: Rows, x: Buffer) -> Iterable[Op]:
        """Caches the rows, and attends to nothing."""

    def on_trial(self, b: Builder) -> tuple[Block, TrialKeys | None]:
        """The same block for guessed tokens, which mustn't change what it keeps in slots."""


class Mtp:
    name, most_drafts, block_rows, filler = "MTP", 4, 0, 0

    def __init__(
        self, b: Builder, model: Decoder, residual: Residual, attention: MtpAttention, ffn: Block, streams: int
    ) -> None:
        """A plain residual's hidden state is taken after the last norm. One of several streams is taken as it is."""
        width, self._model, self._residual, self._ffn = b.width, model, residual, ffn
        self._attention, (self._guessing, self._trial) = attention, attention.on_trial(b)
        self._read_attention, self._read_ffn, self._read_output = map(residual.reader, ("attn", "ffn", "output"))
        own_table, own_head = (b.has(f"nextn.{name}") for name in ("embed_tokens", "shared_head_head"))
        self._table = (
            b.device.embedding(b.tensor("nextn.embed_tokens", b.vocabulary, width)) if own_table else model.embedding
        )
        self._head = b.matrix(width, {"nextn.shared_head_head": b.vocabulary}) if own_head else model.output
        weights = b.vector("nextn.hnorm", streams, width)
        self._hidden_norms = [RmsNorm(weights[i * width : (i + 1) * width], b.epsilon) for i in range(streams)]
        self._token_norm, self._join = b.norm("nextn.enorm", width), b.matrix(2 * width, {"nextn.eh_proj": width})
        self._latest = b.per_sequence(1, streams * width)  # the hidden state of a sequence's last position
        self._hidden = model.exact if streams == 1 else residual.state
        self._earlier, self._both = b.activation("earlier", streams * width), b.activation("both", 2 * width)
        self._joined = b.operand("joined", 2 * width)

    def tap(self, layer: int, rows: Rows) -> Iterable[Op]:
        return ()

    def follow(self, rows: Rows) -> Iterator[Op]:
        """Only the layer's keys and values are needed, so neither attention nor the experts run."""
        n = rows.count
        yield Delay(self._hidden(n), self._latest, self._earlier(n), rows)
        yield from self._enter(rows, self._earlier(n))
        yield from self._attention.store(rows, self._model.x(n))

    def propose(self, stage: Stage) -> Iterator[Op]:
        rows, n, residual = stage.rows, stage.rows.count, self._residual
        x, exact, hidden = self._model.x(n), self._model.exact(n), self._hidden(n)
        if stage.index == 0:
            yield Gather(replace(self._latest, shape=(len(self._latest), hidden.shape[1])), rows.slots, hidden)
            yield from [self._trial.begin(rows)] if self._trial else ()
        flow = Flow(rows, stage.experts, x, exact, residual.block_output(n), residual.scale, residual.adds)
        yield from self._enter(rows, hidden)
        yield from self._guessing.ops(flow)
        yield from self._read_ffn(rows, x, exact)
        yield from self._ffn.ops(flow)
        yield from self._read_output(rows, x, exact)
        yield Matmul(self._head, x, self.logits(stage))

    def logits(self, stage: Stage) -> Buffer:
        return self._model.logits[: stage.rows.count]

    def _enter(self, rows: Rows, hidden: Buffer) -> Iterator[Op]:
        """Starts each stream of the residual, and reads attention's input from them."""
        n, widths = rows.count, [len(norm.weight) for norm in self._hidden_norms]
        x, both, joined = self._model.x(n), self._both(n), self._joined(n)
        of_token, of_hidden = both.split(widths[0], widths[0])
        yield Embed(self._table, rows.tokens, of_token)
        yield Norm(of_token, self._token_norm, x, of_token)
        streams = zip(hidden.split(*widths), self._hidden_norms, self._residual.state(n).split(*widths), strict=True)
        for source, norm, stream in streams:
            yield Norm(source, norm, x, of_hidden)
            yield SumParts(both, joined)
            yield Matmul(self._join, joined, stream)
        yield from self._read_attention(rows, x, None)
