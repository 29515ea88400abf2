"""DSpark, the drafter of DeepSeek V4 Flash: a few V4 layers that guess a whole block of tokens in one pass.

Their windows hold no tokens, but features of the model's last layers. A block's rows see the window and each other. A
low-rank table of pairs (the "Markov head") then makes each guess depend on the one before it.
"""

from collections.abc import Callable, Iterator

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Embed, Matmul, Norm
from ds4serve.devices.ops.drafting import SumParts, WindowStore
from ds4serve.devices.ops.hyper import STREAMS
from ds4serve.devices.ops.latent import MOST_BLOCK_ROWS, LatentLayer
from ds4serve.models.blocks.compressed_attention import CompressedAttention
from ds4serve.models.blocks.residual import HyperConnections
from ds4serve.models.builder import Block, Builder
from ds4serve.models.decoder import Decoder, Layers
from ds4serve.models.drafters.proposer import MOST_PROPOSED, Stage

HEADROOM = 16  # the features aren't normed, and could overflow an fp16 operand


class DSpark:
    name = "DSpark"

    def __init__(
        self, b: Builder, model: Decoder, layer: Callable[[int, int], tuple[CompressedAttention, Block]]
    ) -> None:
        """`layer` takes an index, and the rows of a block."""
        keys, self._model, self._residual = b.keys, model, HyperConnections(b)
        self.block_rows = keys.integer("dspark.block_size", most=MOST_BLOCK_ROWS)
        self.most_drafts = min(self.block_rows, MOST_PROPOSED)
        self.filler = keys.integer("dspark.noise_token_id", least=0, most=b.vocabulary - 1)
        count = len(listed) if isinstance(listed := keys.get("dspark.target_layers"), list) else 1
        self._taps = keys.integers("dspark.target_layers", max(count, 1), below=model.layers + 1)

        self._windows, kv_tensors = list[LatentLayer](), []

        def noting_its_window(index: int) -> tuple[Block, Block]:
            attention, ffn = layer(index, self.block_rows)
            self._windows.append(attention.layer)
            kv_tensors.append(b.tensor("attn_kv", attention.layer.window.shape[2], b.width))
            return attention, ffn

        self._layers, features = Layers(b, self._residual, noting_its_window), len(self._taps) * b.width
        self._fuse, self._fused_norm = b.matrix(features, {"fc": b.width}), b.norm("enc.output_norm", b.width)
        self._to_kv, rank = b.device.matrix(*kv_tensors), keys.width("dspark.markov_rank")
        self._previous = b.device.embedding(b.tensor("markov_w1", b.vocabulary, rank))
        self._pairs, self._lowered = b.matrix(rank, {"markov_w2": b.vocabulary}), b.operand("previous token", rank)
        self._features, self._joined = b.activation("features", features), b.operand("joined", features)
        self._kv = b.activation("projected", self._to_kv.shape[0])

    def tap(self, layer: int, rows: Rows) -> Iterator[Op]:
        streams = self._residual.state(rows.count)
        parts = self._features(rows.count).split(*[streams.shape[1] // STREAMS] * len(self._taps))
        for tap, part in zip(self._taps, parts, strict=True):
            if tap == layer:
                yield SumParts(streams, part, 1 / STREAMS)

    def follow(self, rows: Rows) -> Iterator[Op]:
        n = rows.count
        x, fused, kv = self._model.x(n), self._model.exact(n), self._kv(n)
        yield SumParts(self._features(n), self._joined(n), 1 / HEADROOM)
        yield Matmul(self._fuse, self._joined(n), fused, HEADROOM)
        yield Norm(fused, self._fused_norm, x)
        yield Matmul(self._to_kv, x, kv)
        parts = kv.split(*(layer.window.shape[2] for layer in self._windows))
        yield from (WindowStore(layer, part, rows) for layer, part in zip(self._windows, parts, strict=True))

    def propose(self, stage: Stage) -> Iterator[Op]:
        if stage.index == 0:
            yield Embed(self._model.embedding, stage.block.tokens, self._residual.state(stage.block.count))
            yield from self._layers.ops(stage.block, stage.experts)
            yield from self._model.head(stage.block, stage.picks)
        lowered = self._lowered(stage.rows.count)
        yield Embed(self._previous, stage.rows.tokens, lowered)
        yield Matmul(self._pairs, lowered, self.logits(stage), add=True)

    def logits(self, stage: Stage) -> Buffer:
        return self._model.logits[stage.index * stage.rows.count : (stage.index + 1) * stage.rows.count]
