"""Each op as launches of the kernels in `kernels/`, in a method of the op's name."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.attention import AttentionLaunches
from ds4serve.devices.cuda.launches.delta import DeltaLaunches
from ds4serve.devices.cuda.launches.experts import ExpertLayer
from ds4serve.devices.cuda.launches.fusion import FusedLatent, FusedMoe
from ds4serve.devices.cuda.launches.launcher import Launcher, divide_up, instance, threads_for_row
from ds4serve.devices.cuda.launches.matmul import WGMMA_JOB, MatmulLauncher
from ds4serve.devices.cuda.launches.route import RouterLaunches
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.launches.streams import StreamLaunches
from ds4serve.devices.cuda.layouts import stored
from ds4serve.devices.ops import dense, drafting, hyper, moe, sampling
from ds4serve.devices.ops.base import Op


class OpLaunches(AttentionLaunches, DeltaLaunches, StreamLaunches):
    def __init__(self, launch: Launcher, scratch: Scratch, codebook: Buffer, codebook_fp16: Buffer) -> None:
        super().__init__(launch, scratch)
        self._codebook, self._matmul = codebook, MatmulLauncher(launch, scratch, codebook_fp16)

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._scratch.used_bytes = 0
            getattr(self, op.name)(op)

    def embed(self, op: dense.Embed) -> None:
        tensor, table = op.table.tensor, Buffer.contiguous(op.table.address, (1,), np.uint8)
        width, threads = tensor.shape[1], 256 if tensor.row_bytes > 256 else 32
        kernel = instance(
            "embed", tensor.type, width, op.out.shape[1] // width // op.per_row, op.per_row, op.out.operand
        )
        arguments = (table, self._codebook, op.tokens, op.out, float(op.scale))
        self._launch("fetch", kernel, (len(op.tokens),), threads, *arguments, shared_bytes=tensor.row_bytes + 256)

    def gather(self, op: dense.Gather) -> None:
        words = stored(op.x).row_bytes // 4
        self._launch("rows", instance("gather", words), (len(op.out),), min(words, 1024), op.x, op.picks, op.out)

    def norm(self, op: dense.Norm) -> None:
        (rows, width), threads = op.x.shape, threads_for_row(op.x.shape[1])
        arguments = (op.x, op.norm.weight, float(op.norm.epsilon), op.out, op.exact)
        self._launch("rows", instance("norm", width, threads), (rows,), threads, *arguments)

    def matmul(self, op: dense.Matmul) -> None:
        self._matmul.dense(op.matrix, op.x, op.out, op.scale, op.add, op.bias)

    def fused_latent(self, op: FusedLatent) -> None:
        matmul = op.matmul
        interleaved = self.latent_attention(op.attention, self._matmul.dense_job(len(matmul.x)) == WGMMA_JOB)
        self._scratch.used_bytes = 0
        self._matmul.dense(matmul.matrix, matmul.x, matmul.out, matmul.scale, matmul.add, matmul.bias, interleaved)

    def sum_parts(self, op: drafting.SumParts) -> None:
        rows, width = op.out.shape
        kernel = instance("sum_parts", width, op.x.shape[1] // width, op.out.operand)
        self._launch("drafting", kernel, (rows, divide_up(width, 1024)), 256, op.x, op.out, float(op.scale))

    def delay(self, op: drafting.Delay) -> None:
        (rows, width), arguments = op.x.shape, (op.x, op.ring, op.out, op.rows)
        self._launch("drafting", instance("delay", width), (rows, divide_up(width, 1024)), 256, *arguments)
        self._remember(op.x, op.ring, op.rows)

    def hyper_connect(self, op: hyper.HyperConnect) -> None:
        (rows, width), mixer, outputs = op.out.shape, op.mixer, len(op.mixer.weights)
        sums = self._scratch.take(rows, divide_up(width, 128), 32)
        grid = (sums.shape[1], self._launch.row_blocks(rows, sums.shape[1]))
        kernel = instance("hyper_write", width, outputs, 1 if rows == 1 else 4)
        self._launch("hyper", kernel, grid, 256, op.streams, op.block, op.mix, mixer.weights, sums, rows)
        threads = threads_for_row(width, most=512)
        kernel, grid = instance("hyper_read", width, outputs, threads), (rows, 2 if outputs > 4 else 1)
        weights = (mixer.base, mixer.scale, mixer.rounds, float(mixer.epsilon), op.norm.weight, float(op.norm.epsilon))
        self._launch("hyper", kernel, grid, threads, op.streams, sums, *weights, op.mix, op.out, op.exact)

    def route(self, op: moe.Route) -> None:
        router = RouterLaunches(self._launch, self._scratch, op)
        router.dots()
        router.choose()

    def experts(self, op: moe.Experts) -> None:
        ExpertLayer(self._launch, self._matmul, self._scratch, op).run()

    def fused_moe(self, op: FusedMoe) -> None:
        router = RouterLaunches(self._launch, self._scratch, op.route)
        if op.before:
            router.norm_and_dots(op.before)
        else:
            router.dots()
        if len(op.route.x) > 1:
            router.choose()
        next_route = op.next_route and replace(op.next_route, x=op.route.x)
        layer = ExpertLayer(self._launch, self._matmul, self._scratch, op.experts)
        layer.run(router if len(op.route.x) == 1 else None, op.after, next_route)

    def sample(self, op: sampling.Sample) -> None:
        (rows, vocabulary), state = op.logits.shape, op.state
        parts = self._scratch.take(rows, divide_up(vocabulary, 2048), 13, dtype=np.int32)  # of sample.cu's `Part`
        both, grid = (op.logits, op.params, self._scratch.take(rows, vocabulary), parts), (parts.shape[1], rows)
        drafts = (op.drafts.tokens, op.drafts.masks) if op.drafts else (None, None)
        adjustments = (state.seen, state.bias, state.masks, *drafts)
        self._launch("sample", instance("survey", vocabulary), grid, 256, *both, *adjustments)
        self._launch("sample", instance("sample", vocabulary), (rows,), 1024, *both, op.out)

    def commit(self, op: sampling.Commit) -> None:
        drafts = op.drafts.tokens if op.drafts else None
        arguments = (op.params, op.sampled, op.state.last_tokens, op.state.seen, drafts, len(op.params))
        self._launch("sample", instance("commit", 64), (divide_up(len(op.params), 64),), 64, *arguments)
