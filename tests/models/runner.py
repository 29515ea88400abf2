"""Runs one sequence through a model on a back end, without the engine."""

from dataclasses import replace

import numpy as np

from ds4serve.devices.backends import footprint
from ds4serve.devices.buffers import Arena
from ds4serve.devices.device import Workload
from ds4serve.devices.expert_cache import pools_of
from ds4serve.devices.ops.base import Rows
from ds4serve.engine.plan.measure import measure
from ds4serve.models.architectures import Architecture
from ds4serve.models.memory import ModelMemory
from ds4serve.weights.file import ModelFile
from tests.devices.backends import open_backend

LOGIT_ROWS = 64


class Runner:
    def __init__(self, backend, path, context, rows=None, kv_rounding=False):
        self.architecture = architecture = Architecture(ModelFile.open(path))
        self.context, rows = context, rows or context
        workload = Workload(rows, 1, LOGIT_ROWS, context, architecture.experts_used, prefetch=True)
        scratch_bytes = measure(architecture, footprint("cuda"), workload).scratch
        self.device = device = open_backend(backend, replace(workload, scratch_bytes=scratch_bytes))

        sizes = measure(architecture, footprint("reference"), workload)  # its float32 cache is the largest
        page_count = -(-context // architecture.page_tokens)
        pages, slots = self._arena(page_count, sizes.page), self._arena(1, sizes.slot)
        self.model = architecture.build(ModelMemory(device, pages, slots, rows, LOGIT_ROWS, kv_rounding))

        pools = np.bincount(pools_of(architecture.experts)) * architecture.experts[0].count
        self.experts = device.expert_cache(architecture.experts, pools.tolist())
        self._page_table = device.constant(np.arange(page_count, dtype=np.int32)[None, ::-1].copy())
        self._inputs = [device.buffer((rows,), np.int32) for _ in range(4)]
        self._picks, self._saves = device.buffer((LOGIT_ROWS,), np.int32), device.buffer((1, 2), np.int32)[:0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.device.close()

    def rows(self, tokens, start=0):
        n = len(tokens)
        inputs = [buffer[:n] for buffer in self._inputs]
        for buffer, values in zip(inputs, (tokens, range(start, start + n), [0] * n, [start] * n), strict=True):
            self.device.write(buffer, np.array(values, np.int32))
        return Rows(
            *inputs, self._page_table, self._saves, one_each=n == 1, longest=self.context if n == 1 else start + n
        )

    def logits(self, tokens, chunks=None, whole=False):
        """At every position. The chunks' lengths are taken in turn, and a chunk of one token is a decode step.

        With `whole`, the back end sees all of a step's ops at once, as it does when it records them.
        """
        run = self.device.rehearse if whole else self.device.run
        pieces, start, chunks = [], 0, list(chunks or [len(tokens)])
        while start < len(tokens):
            chunk = tokens[start : start + chunks[0]]
            run(list(self.model.forward(rows := self.rows(chunk, start), self.experts)))
            for first in range(0, len(chunk), LOGIT_ROWS):
                picks = np.arange(first, min(first + LOGIT_ROWS, len(chunk)), dtype=np.int32)
                self.device.write(self._picks[: len(picks)], picks)
                pieces.append(self.head(rows, self._picks[: len(picks)]))
            start, chunks = start + len(chunk), chunks[1:] + chunks[:1]
        return np.concatenate(pieces)

    def head(self, rows, picks):
        self.device.run(self.model.head(rows, picks))
        return self.device.read(self.model.logits[: len(picks)])

    def _arena(self, entries, nbytes):
        """Full of NaN, which nothing may read before it has been overwritten."""
        return Arena(self.device.constant(np.full((entries, max(nbytes, 16)), 0xFF, np.uint8)))
