"""What an engine allocates on a back end, found by a dry run. So the plan can't drift from what is allocated."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from ds4serve.devices.device import Footprint, Workload
from ds4serve.devices.expert_cache import CacheTable, ExpertCache, pools_of
from ds4serve.devices.ops.base import FEW_ROWS
from ds4serve.engine.drafts.proposals import Proposal, proposal_sizes
from ds4serve.engine.packed import aligned
from ds4serve.engine.program import Program, StepSize
from ds4serve.models.architectures import Architecture
from ds4serve.models.memory import DryMemory, ModelMemory
from ds4serve.weights.tensor import Tensor


@dataclass(frozen=True)
class Measures:
    """In bytes of device memory."""

    weights: int  # all but the routed experts
    activations: int  # the cache table too
    scratch: int
    page: int
    slot: int  # of one sequence or snapshot; 0 if the model keeps nothing outside its pages
    tables: tuple[Tensor, ...]  # the embeddings, which take none


def measure(architecture: Architecture, footprint: Footprint, workload: Workload) -> Measures:
    dry, layers, sequences = DryMemory(footprint.cache_dtype), tuple(architecture.experts), workload.decode_rows
    program = Program(
        architecture, ModelMemory(dry, dry.pages, dry.slots, workload.rows, workload.logit_rows), workload
    )
    counts = (len(layers), layers[0].count, max(pools_of(layers)) + 1)
    cache = ExpertCache(layers, (), CacheTable(dry.buffer((1, CacheTable.nbytes(*counts)), np.uint8), *counts))
    largest = (
        program.largest._replace(picks=min(workload.logit_rows, program.largest.picks)),
        StepSize(sequences, 0, sequences, True),
        StepSize(min(workload.rows, FEW_ROWS), 0, 1, False),
        StepSize(1, 0, 1, True),  # it may have kernels of its own
    )
    steps = [program.ops(size, workload.context, cache) for size in largest]
    for size in proposal_sizes(program.model.proposer, sequences, workload.rows):
        steps.append(Proposal(program, size, workload.context).ops(0, cache))
    return Measures(
        weights=sum(map(aligned, [*dry.constant_bytes, *(footprint.matrix_bytes(m.tensors) for m in dry.matrices)])),
        activations=sum(map(aligned, [*dry.buffer_bytes, *(footprint.operand_bytes(*each) for each in dry.operands)])),
        scratch=footprint.scratch_bytes(chain(*steps)),
        page=aligned(max(dry.pages.used_bytes, 1)),  # a model of window layers alone keeps nothing in its pages
        slot=aligned(dry.slots.used_bytes),
        tables=tuple(dry.tables),
    )
