"""Choosing and launching the kernels of `matmul.cu`, `hopper.cu` and `hopper_experts.cu`."""

from dataclasses import dataclass
from functools import cache
from math import log2

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.layouts import CODEBOOK_BYTES, PACKED_BYTES, STEP, TILE, RowRun, padded, runs_of
from ds4serve.devices.ops.dense import Matrix
from ds4serve.weights.tensor import QuantType

MOST_GEMV_ROWS = 192
GEMV_JOB, GEMM_JOB, WGMMA_JOB = 8, 64, 128  # tokens
GEMM_RING_BYTES = 3 * GEMM_JOB * 320
WGMMA_RING_BYTES = 4 * WGMMA_JOB * 256 + 1024  # with room to align it
MOST_PAIRED_BYTES = 176  # of 256 weights. A warp of `expert_wgmma` has no registers for two tiles of larger ones
# A block of `expert_wgmma` takes as many items as make up so many steps, if that leaves so many blocks for each SM.
MOST_BLOCK_STEPS, FEWEST_WAVES = 64, 7
CROWDED_TILES = 16  # of experts, for each SM: more than it has warps
MOST_ROUNDS, FEWEST_ROLLING_BYTES = 8, 12e6  # of `RollingGemv`. With more rounds, blocks soon fall out of step anyway
MOST_SPAN_BYTES = 550  # of a row's span, which `RollingGemv` keeps in registers
AHEAD_BYTES = 160  # of an expert's row, which `gate_and_up` loads together. With more, its longer loop is slower
FEWEST_PAIRED_TILES = 256  # half as many blocks must still fill a GPU


Batch = tuple[Buffer, Buffer, Buffer]  # see jobs.cuh
NO_BATCH = (None, None, None)


@dataclass(frozen=True)
class Tiling:
    file: str
    kernel: str
    blocks_per_job: int
    threads: int
    shared_bytes: int
    pairs_as: str | None = None  # the struct that `gemv_pair` takes, if it can


def span_of(rows: int, columns: int) -> int:
    """The steps in a span. It depends on the matrix alone, since it fixes the order of the sums.

    Short spans give a small matrix enough warps to keep memory busy; long ones save the wide kernel work.
    """
    steps = divide_up(columns, STEP)
    return min(steps, max(4 if divide_up(rows, TILE) * steps >= 8192 else 2, divide_up(steps, 16)))


@cache
def tiling_of(
    run: RowRun,
    groups: int,
    fan: int,
    store: str,
    job_size: int,
    crowded: bool = False,
    biased: bool = False,
    rounds: int = 1,
) -> Tiling:
    span = divide_up(run.columns, STEP) if fan else span_of(run.rows, run.columns)
    shape = instance("Shape", run.type, run.rows // groups, run.columns, groups, span, fan, store, biased)
    tiles, codebook_bytes = divide_up(run.rows // groups, TILE), CODEBOOK_BYTES.get(run.type, 0)
    if job_size == WGMMA_JOB:
        shared_bytes, per_warp = codebook_bytes + WGMMA_RING_BYTES, 1 + (PACKED_BYTES[run.type] <= MOST_PAIRED_BYTES)
        if not fan:
            return Tiling("hopper", instance("gemm_wgmma", shape), groups * divide_up(tiles, 8), 256, shared_bytes)
        kernel = instance("expert_wgmma", shape, per_warp)
        return Tiling("hopper_experts", kernel, divide_up(tiles, 8 * per_warp), 384, shared_bytes)
    if job_size == GEMM_JOB:
        per_warp = 1 if run.type == QuantType.F16 else 2  # fp16 takes too many registers for two
        blocks = groups * divide_up(tiles, 8 * per_warp)
        return Tiling("matmul", instance("gemm", shape, per_warp), blocks, 256, codebook_bytes + GEMM_RING_BYTES)
    if fan:
        per_warp, warps = (2, 12) if crowded and run.type != QuantType.F16 else (1, 16)
        return Tiling("matmul", instance("expert_gemv", shape, per_warp, warps), tiles, 32 * warps, codebook_bytes)
    spans, octets = divide_up(run.columns, span * STEP), job_size // 8
    has_registers = octets <= span and run.type != QuantType.F16 and not codebook_bytes
    paired = octets > 1 and groups * tiles >= FEWEST_PAIRED_TILES and has_registers
    per_warp, crews = 1 + paired, max(8 // spans, 1)
    gemv, blocks = instance("Gemv", shape, octets, per_warp, crews), groups * divide_up(tiles, per_warp * crews)
    can_roll = run.columns % (span * STEP) == 0 and span * PACKED_BYTES[run.type] // 2 <= MOST_SPAN_BYTES
    if rounds > 1 and can_roll and not codebook_bytes:
        gemv, blocks = instance("RollingGemv", shape, crews, rounds), divide_up(groups * tiles, crews * rounds)
        return Tiling("matmul", instance("gemv", gemv), blocks, 32 * spans * crews, rounds * spans * crews * 512, gemv)
    warps, pairs_as = spans * crews, gemv if octets <= 2 and not codebook_bytes else None
    return Tiling(
        "matmul", instance("gemv", gemv), blocks, 32 * warps, codebook_bytes + warps * per_warp * octets * 512, pairs_as
    )


class MatmulLauncher:
    def __init__(self, launch: Launcher, scratch: Scratch, codebook: Buffer) -> None:
        self._launch, self._scratch = launch, scratch
        self._codebook = codebook  # in fp16
        self.gemm_job = WGMMA_JOB if launch.driver.hopper else GEMM_JOB

    def dense_job(self, tokens: int) -> int:
        return 8 if tokens <= 8 else 16 if tokens <= 16 else 32 if tokens <= MOST_GEMV_ROWS else self.gemm_job

    def dense(
        self,
        matrix: Matrix,
        x: Buffer,
        out: Buffer,
        scale: float = 1.0,
        add: bool = False,
        bias: Buffer | None = None,
        interleaved: bool = False,
    ) -> None:
        tokens, groups = len(x), x.shape[1] // matrix.shape[1]
        store = "OPERAND" if out.operand else "ADD" if add else "SET"
        job_size = self.dense_job(tokens)
        mark, x = self._scratch.used_bytes, self.input_for(job_size, x, interleaved)
        self._scratch.used_bytes = mark  # nothing else runs until that copy of x has been read
        rounds = self._rounds(matrix, groups) if job_size == 8 else 1
        parts = [
            (
                tiling_of(run, groups, 0, store, job_size, biased=bias is not None, rounds=rounds),
                self._shape(matrix.address, run, x, out, None, scale, bias),
            )
            for run in runs_of(matrix.tensors)
        ]
        while parts:
            tiling, shape = parts.pop()
            if parts and tiling.pairs_as and (other := parts[-1][0]).pairs_as:  # there is only one job then
                threads, shared_bytes = max(tiling.threads, other.threads), max(tiling.shared_bytes, other.shared_bytes)
                kernel = instance("gemv_pair", tiling.pairs_as, other.pairs_as, threads // 32)
                grid, arguments = (
                    (tiling.blocks_per_job + other.blocks_per_job,),
                    (shape, parts.pop()[1], tiling.blocks_per_job),
                )
                self._launch("matmul", kernel, grid, threads, *arguments, shared_bytes=shared_bytes)
            else:
                self._run(tiling, divide_up(tokens, job_size) * tiling.blocks_per_job, shape)

    def input_for(self, job_size: int, x: Buffer, interleaved: bool = False) -> Buffer:
        """`x` in the order in which jobs of that size read it."""
        if job_size != WGMMA_JOB:
            return x
        out, pieces = self._scratch.operand(len(x), x.shape[1]), padded(x.shape[1]) // 8
        if interleaved:  # the room is taken even so, or a dry run would measure too little for unfused ops
            return x
        self._launch("hopper", instance("interleave", pieces), (len(x), divide_up(pieces, 512)), 128, x, out)
        return out

    def routed(
        self, run: RowRun, batch: Batch, most_jobs: int, job_size: int, fan: int, x: Buffer, out: Buffer, few: bool
    ) -> None:
        """out[pair] = the pair's expert times x[pair // fan], for the batch's pairs. Misses are mostly `few`."""
        crowded = most_jobs * divide_up(run.rows, TILE) > CROWDED_TILES * self._launch.driver.sms
        tiling = tiling_of(run, 1, fan, "SET", job_size, crowded and not few)
        sms, items = self._launch.driver.sms, most_jobs * tiling.blocks_per_job
        shape = self._shape(0, run, x, out, batch, 1.0)
        if job_size == GEMV_JOB:  # its blocks loop over the jobs, so no more are needed than run at once
            self._run(tiling, min(items, sms), shape)
        elif job_size == GEMM_JOB:
            self._run(tiling, items, shape)
        elif few:  # a small grid that loops, since even a block without a job holds an SM for a while
            self._run(tiling, min(items, 4 * sms), shape, 1)
        else:
            in_a_row = max(min(MOST_BLOCK_STEPS * STEP // run.columns, items // (FEWEST_WAVES * sms)), 1)
            self._run(tiling, divide_up(items, in_a_row), shape, in_a_row)

    def of_row(
        self, run: RowRun, batch: Batch, x: Buffer, out: Buffer, swiglu: tuple[str, Argument] | None = None
    ) -> None:
        """`routed` for the one row of `x` or, directly after that, for what a `Swiglu` (type and struct) makes."""
        steps, tiles = divide_up(run.columns, STEP), divide_up(run.rows, TILE)
        warps = divide_up(tiles, max(self._launch.driver.sms // len(out), 1))  # a block for each SM
        warps = min(max(warps, 4, divide_up(run.columns, 1024)), 16)
        ahead = 1 << max(round(log2(AHEAD_BYTES / PACKED_BYTES[run.type] * 2)), 0)
        if swiglu:  # its registers must fit beside those of the kernel before it
            ahead = 2 if warps <= (12 if PACKED_BYTES[run.type] <= 256 else 4) else 1
        ahead = min(ahead, divide_up(steps, 2))
        shape, own = instance("Shape", run.type, run.rows, run.columns, 1, steps, 1, "SET"), swiglu or ()
        kernel = instance("swiglu_and_down" if swiglu else "gate_and_up", shape, warps, ahead, *own[:1])
        arguments, grid = (self._shape(0, run, x, out, batch, 1.0), *own[1:]), (divide_up(tiles, warps), len(out))
        shared_bytes = CODEBOOK_BYTES.get(run.type, 0) + 2 * steps * STEP
        self._launch("one_row", kernel, grid, 32 * warps, *arguments, shared_bytes=shared_bytes)

    def _rounds(self, matrix: Matrix, groups: int) -> int:
        """How many times the GEMV's blocks fill the GPU, if that suits `RollingGemv`. Otherwise 1."""
        if matrix.nbytes < FEWEST_ROLLING_BYTES:
            return 1
        tilings = [tiling_of(run, groups, 0, "SET", GEMV_JOB) for run in runs_of(matrix.tensors)]
        if {each.threads for each in tilings} not in ({256}, {512}):
            return 1
        threads = sum(each.blocks_per_job * each.threads for each in tilings)
        rounds = divide_up(threads, 512 * self._launch.driver.sms)
        return rounds if rounds <= MOST_ROUNDS else 1

    def _shape(
        self,
        base: int,
        run: RowRun,
        x: Buffer,
        out: Buffer,
        batch: Batch | None,
        scale: float,
        bias: Buffer | None = None,
    ) -> Argument:
        """The struct of `shape.cuh`."""
        weights = Buffer(base + run.offset, (1,), np.dtype(np.uint8), 1)
        return weights, self._codebook, x, out, bias, batch or NO_BATCH, len(x), run.first_row, float(scale)

    def _run(self, tiling: Tiling, blocks: int, *arguments: Argument) -> None:
        self._launch(
            tiling.file, tiling.kernel, (blocks,), tiling.threads, *arguments, shared_bytes=tiling.shared_bytes
        )
