"""Dividing memory, once. A pure function of the model's header, the settings and the machine."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ds4serve.devices.backends import BACKENDS, Backend, Kind
from ds4serve.devices.cuda.driver.card import Abilities
from ds4serve.devices.device import Footprint, Workload
from ds4serve.devices.expert_cache import pools_of
from ds4serve.devices.io.streaming import Streaming
from ds4serve.engine.drafts.proposals import proposal_sizes
from ds4serve.engine.plan.host_ram import (
    PINNED_AS,
    SMALL_TABLE_BYTES,
    HostRam,
    Pinned,
    asked_to_stream,
    choose_pinning,
    least_tier,
    plan_tier,
    reading_lines,
    tier_lines,
)
from ds4serve.engine.plan.measure import Measures, measure
from ds4serve.engine.plan.reading import check_reading, choose_reading
from ds4serve.engine.plan.sizes import MIB, part_line, size
from ds4serve.engine.program import MOST_DRAFT_ROWS, MOST_SNAPSHOTS, padded_sizes
from ds4serve.errors import UserError
from ds4serve.kv.space import KvShape
from ds4serve.models.architectures import Architecture
from ds4serve.settings.engine import EngineSettings, ExpertBudget
from ds4serve.settings.values import Budget

LONG_CONTEXT = 131072  # what agents expect; experts give way for this much KV
SHORT_CONTEXT = 32768  # the least that they can work with
SHORTEST_CHUNK = 32
FEWEST_SNAPSHOTS = 4
FEWEST_SPARE_SLOTS, MOST_SPARE_SLOTS = 3, 8  # a model with state in slots verifies so many drafts in a step
LINK_BOUND_SHARE = 3 / 4  # with fewer of the experts in VRAM, a short chunk takes nearly as long as a full one
SHRUNK_SHARE = 3 / 4  # of the expert cache, after an allocation has failed


@dataclass(frozen=True)
class Defaults:
    chunk: int
    shared_chunk: int  # beside running streams
    rows_per_decode: int  # they get a step for every so many of its tokens
    logit_rows: int
    least_reserve_bytes: int
    reserve_share: float
    recorded_chunks: tuple[int, ...] = ()  # sizes at which prefill would wait for Python, so it is replayed


# On CUDA a long chunk costs one pass over the link whatever its length, and the reserve holds graphs and kernels.
# On the CPU a longer chunk gains nothing, and the reserve is for everything else that runs on the machine.
DEFAULTS: dict[Kind, Defaults] = {
    "cuda": Defaults(4096, 1024, 128, 64, 512 * MIB, 1 / 64, (8, 16, 32, 64, 128)),
    "cpu": Defaults(256, 64, 32, 32, 512 * MIB, 1 / 8),
    "reference": Defaults(256, 64, 32, 32, 512 * MIB, 1 / 8),
}
STREAMING_DEFAULTS = replace(DEFAULTS["cpu"], chunk=1024, shared_chunk=256)  # each chunk is a pass over the disk
SHARED_RAM_DEFAULTS = replace(DEFAULTS["cuda"], reserve_share=DEFAULTS["cpu"].reserve_share)


@dataclass(frozen=True)
class Machine:
    kind: Kind
    memory_bytes: int  # free where the model runs: VRAM if there is any, else RAM
    threads: int = 1
    ram: HostRam = HostRam()  # on CUDA
    file_in_ram: bool = False  # the model lies in tmpfs
    direct_reads: bool = True  # its file system allows O_DIRECT
    card: Abilities = Abilities()

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    @property
    def memory(self) -> str:
        return "shared RAM" if self.card.shares_ram else self.backend.memory


@dataclass(frozen=True)
class Plan:
    machine: Machine
    workload: Workload
    vocabulary: int
    chunk: int
    shared_chunk: int
    rows_per_decode: int
    recorded_chunks: tuple[int, ...]
    draft_sizes: tuple[int, ...]  # the padded rows of steps with drafts; none with --draft none
    proposal_sizes: tuple[int, ...]  # the padded sequences that a trained drafter guesses for; none without one
    measures: Measures
    kv: KvShape
    expert_slots: tuple[int, ...]  # of each pool
    expert_count: int
    expert_bytes: int
    experts_capped: str | None  # the flag that asked for more
    scratch_bytes: int  # activations too
    staging_bytes: int
    reserve_bytes: int
    reading: str = ""  # how misses are read, and why
    pinned: Pinned | None = None  # on CUDA, unless the whole file is

    @property
    def context(self) -> int:
        return self.workload.context

    @property
    def runs_ahead(self) -> bool:
        """Whether a launch returns before its step is done."""
        return self.machine.backend.discrete

    @property
    def state_slots(self) -> int:
        return self.kv.spare.stop

    @property
    def kv_bytes(self) -> int:
        return self.kv.pages * self.measures.page

    @property
    def total_bytes(self) -> int:
        """All that is allocated. The reserve is not."""
        caches = self.kv_bytes + self.state_slots * self.measures.slot + self.expert_bytes
        reading = self.pinned.nbytes if self.pinned and self.machine.card.shares_ram else 0
        return self.measures.weights + self.scratch_bytes + self.staging_bytes + caches + reading

    def kv_bytes_for(self, tokens: int) -> int:
        return -(-tokens // self.kv.page_tokens) * self.measures.page

    def lines(self) -> list[str]:
        machine, kv, slots = self.machine, self.kv, sum(self.expert_slots)
        experts = f"{slots:,} of {self.expert_count:,} experts ({slots / self.expert_count:.1%})"
        capped = f", {self.experts_capped} capped to fit" if self.experts_capped else ""
        costs = f"128k take {size(self.kv_bytes_for(1 << 17))}, 1M {size(self.kv_bytes_for(1 << 20))}"
        state = f"{kv.sequences} running and {kv.snapshots} snapshots"
        state += f", and {kv.spare_slots} for drafts" if kv.spare_slots else ""
        parts = [
            ("dense weights", self.measures.weights, ""),
            ("expert cache", self.expert_bytes, experts + capped),
            ("expert staging", self.staging_bytes, ""),
            ("KV pages", self.kv_bytes, f"{kv.pages * kv.page_tokens:,} tokens; {costs}"),
            ("sequence state", self.state_slots * self.measures.slot, state),
            ("scratch", self.scratch_bytes, f"prefill chunks of {self.chunk:,} tokens"),
            ("reserve", self.reserve_bytes, ""),
        ]
        memory = machine.memory[0].upper() + machine.memory[1:]
        return [
            f"{memory}: {size(self.total_bytes)} planned of {size(machine.memory_bytes)} free",
            *(part_line(name, nbytes, note) for name, nbytes, note in parts if nbytes or name == "expert cache"),
            *self._host_lines(),
            *([f"Misses: {self.reading}"] if self.reading and slots < self.expert_count else []),
            f"Context: {self.context:,} tokens, for up to {kv.sequences} sequences at once",
        ]

    def _host_lines(self) -> list[str]:
        machine, pinned = self.machine, self.pinned
        if not machine.backend.discrete:
            large_bytes = sum(table.nbytes for table in self.measures.tables if table.nbytes > SMALL_TABLE_BYTES)
            large = [f"Embedding: {size(large_bytes)} that is read from the file, row by row"] if large_bytes else []
            return [*large, f"Threads: {machine.threads}"]
        if pinned is None:
            return [f"RAM: {size(machine.ram.file_bytes)}, {PINNED_AS[self.workload.streaming.pinning]}"]
        return reading_lines(pinned) if machine.card.shares_ram else tier_lines(pinned, machine.ram, self.expert_count)


def plan_memory(architecture: Architecture, settings: EngineSettings, footprint: Footprint, machine: Machine) -> Plan:
    """The plan, or a `UserError` that says what doesn't fit and which flag to change."""
    if settings.ctx is not None and settings.ctx > architecture.context:
        raise UserError(f"--ctx {settings.ctx} is more than the model's context of {architecture.context} tokens")
    budget, backend, card, in_ram = settings.expert_budget, machine.backend, machine.card, machine.file_in_ram
    check_reading(settings, backend, card)

    def planned(streaming: Streaming, budget: ExpertBudget | None, reads: bool = False) -> Plan:
        return _halving(_Planner(architecture, settings, footprint, machine, streaming, budget, reads))

    def streamed(budget: ExpertBudget | None, why: str | None) -> Plan:
        streaming, note = choose_reading(settings, in_ram, machine.direct_reads, card.watchdog, why)
        return replace(planned(streaming, budget, reads=True), reading=note)

    if not backend.reads_disk:
        return planned(Streaming(), budget)
    if not backend.discrete:
        roomiest = streamed(None, None)
        experts_fit = sum(roomiest.expert_slots) == roomiest.expert_count
        return streamed(budget, None if experts_fit else "as the experts don't fit in RAM")

    if card.shares_ram and in_ram and budget is None:  # a slot would be an expert's second copy in the same RAM
        budget = ExpertBudget(0, "--expert-cache")
    why = asked_to_stream(settings, in_ram, sum(layer.count * layer.expert_bytes for layer in architecture.experts))
    if why is None and (pinning := choose_pinning(machine.ram, card, in_ram)):
        return planned(Streaming(pinning=pinning), budget)
    if card.shares_ram:
        return streamed(budget, why or "as the page cache would hold them a second time")
    why = why or (None if machine.ram.has_room() else "as the file doesn't fit in RAM")
    return _with_ram_tier(streamed(budget, why), architecture, settings)


def shrink(plan: Plan, architecture: Architecture, settings: EngineSettings, footprint: Footprint) -> Plan:
    """The same plan with a smaller expert cache. Nothing else takes the room."""
    smaller = _Planner(architecture, settings, footprint, plan.machine, plan.workload.streaming, None).shrink(plan)
    return (
        _with_ram_tier(smaller, architecture, settings) if plan.pinned and not plan.machine.card.shares_ram else smaller
    )


def _with_ram_tier(plan: Plan, architecture: Architecture, settings: EngineSettings) -> Plan:
    needed = sum(plan.expert_slots) < plan.expert_count
    return _with_pinned(plan, plan_tier(settings, plan.machine.ram, architecture.experts, plan.measures.tables, needed))


def _with_pinned(plan: Plan, pinned: Pinned) -> Plan:
    streaming = replace(plan.workload.streaming, ram_tier=pinned.tier)
    return replace(plan, pinned=pinned, workload=replace(plan.workload, streaming=streaming))


def _halving(planner: "_Planner") -> Plan:
    """Shortens the default chunk until its scratch is modest."""
    settings, machine = planner.settings, planner.machine
    chunk = settings.prefill_chunk or planner.defaults.chunk
    while True:
        may_halve = settings.prefill_chunk is None and chunk > SHORTEST_CHUNK
        try:
            plan = planner.plan(chunk)
            if not may_halve or plan.scratch_bytes <= machine.memory_bytes // 4:
                return plan
        except UserError:
            if not may_halve:
                raise
        chunk //= 2


class _Planner:
    def __init__(
        self,
        architecture: Architecture,
        settings: EngineSettings,
        footprint: Footprint,
        machine: Machine,
        streaming: Streaming,
        budget: ExpertBudget | None,
        reads: bool = False,
    ) -> None:
        """Where the file is read, and not pinned, a GPU that shares RAM takes the buffers for that from its pool."""
        self.architecture, self.settings, self.footprint, self.machine = architecture, settings, footprint, machine
        self.streaming, self.budget, discrete = streaming, budget, machine.backend.discrete
        self.defaults = STREAMING_DEFAULTS if streaming.direct and not discrete else DEFAULTS[machine.kind]
        if machine.card.shares_ram:
            self.defaults = SHARED_RAM_DEFAULTS
        self.reads_into_pool = reads and machine.card.shares_ram
        self.prefetch = settings.prefetch and discrete and not reads and not machine.card.shares_ram  # no PCIe there
        self.context = settings.ctx or architecture.context
        self.memory = machine.memory
        reserve = max(self.defaults.least_reserve_bytes, int(machine.memory_bytes * self.defaults.reserve_share))
        self.reserve_bytes = reserve if settings.cache_reserve is None else settings.cache_reserve

        layers, pools = architecture.experts, pools_of(architecture.experts)
        self.pool_experts = [pools.count(pool) * layers[0].count for pool in range(max(pools) + 1)]
        self.slot_bytes = [footprint.slot_bytes(layers[pools.index(pool)]) for pool in range(max(pools) + 1)]
        self.all_expert_bytes = self._bytes_of(self.pool_experts)
        self.wanted_slots = self.pool_experts
        if budget and isinstance(budget.amount, int):
            self.wanted_slots = self._counted_slots(budget.amount)
        elif budget and isinstance(budget.amount, Budget):
            self.wanted_slots = self._slots(min(budget.amount.bytes_of(self.all_expert_bytes), self.all_expert_bytes))
        self.wanted_expert_bytes = self._bytes_of(self.wanted_slots)

    def plan(self, chunk: int) -> Plan:
        """Staging is needed only if some expert has no slot, so the plan without it is tried first."""
        bare = self._bare(chunk, self.context)
        if self.wanted_expert_bytes == self.all_expert_bytes:
            room = self._room(bare)
            if room > self.all_expert_bytes and self._least_pages(bare) * bare.measures.page <= room:
                plan = self._fill(bare)
                if plan.expert_bytes == self.all_expert_bytes:
                    return plan
        return self._fill(self._with_staging(bare))

    def shrink(self, plan: Plan) -> Plan:
        staged = self._with_staging(plan)
        slots = self._slots(max(int(plan.expert_bytes * SHRUNK_SHARE) - staged.staging_bytes + plan.staging_bytes, 0))
        return self._with_slots(staged, slots)

    def _bare(self, chunk: int, context: int) -> Plan:
        """A plan without pages, expert slots and staging."""
        architecture, sequences = self.architecture, self.settings.batched_session
        chunk = min(chunk, context * sequences)
        logit_rows = max(self.defaults.logit_rows, sequences)
        rows = max(chunk, sequences)
        sizes = (rows, sequences, logit_rows, context, architecture.experts_used)
        workload = Workload(*sizes, streaming=self.streaming, prefetch=self.prefetch)
        measures = measure(architecture, self.footprint, workload)
        workload = replace(workload, scratch_bytes=measures.scratch, instruction_set=self.settings.instruction_set)
        draft_rows = 1 if self.settings.draft == "none" else min(rows, context, MOST_DRAFT_ROWS)
        snapshots, spare_slots = None, 0
        if measures.slot:
            affordable = self.machine.memory_bytes // 64 // measures.slot
            snapshots = min(max(affordable, FEWEST_SNAPSHOTS), MOST_SNAPSHOTS) if self.settings.prefix_cache else 0
            spare_slots = min(max(affordable // 4, FEWEST_SPARE_SLOTS), MOST_SPARE_SLOTS, draft_rows - 1)
            draft_rows = min(draft_rows, sequences + spare_slots)
        plan = Plan(
            machine=self.machine,
            workload=workload,
            vocabulary=architecture.vocabulary,
            chunk=chunk,
            shared_chunk=min(chunk, self.defaults.shared_chunk),
            rows_per_decode=self.defaults.rows_per_decode,
            recorded_chunks=tuple(size for size in self.defaults.recorded_chunks if size <= min(chunk, context)),
            draft_sizes=tuple(padded_sizes(draft_rows)[1:]),
            proposal_sizes=proposal_sizes(architecture.proposer, min(sequences, spare_slots, draft_rows // 2), rows),
            measures=measures,
            kv=KvShape(0, architecture.page_tokens, sequences, snapshots, self.settings.prefix_cache, spare_slots),
            expert_slots=(),
            expert_count=sum(self.pool_experts),
            expert_bytes=0,
            experts_capped=None,
            scratch_bytes=measures.activations + measures.scratch,
            staging_bytes=0,
            reserve_bytes=self.reserve_bytes,
        )
        if not self.reads_into_pool:
            return plan
        return _with_pinned(plan, least_tier(self.machine.memory_bytes, architecture.experts, measures.tables))

    def _with_staging(self, bare: Plan) -> Plan:
        return replace(bare, staging_bytes=self.footprint.staging_bytes(self.architecture.experts, bare.workload))

    def _room(self, plan: Plan) -> int:
        return self.machine.memory_bytes - self.reserve_bytes - plan.total_bytes

    def _fill(self, bare: Plan) -> Plan:
        """Gives the room to pages, and what they leave to experts."""
        pages = self._pages(bare)
        plan = bare
        if pages * bare.kv.page_tokens < self.context:  # a shorter context needs less scratch
            plan = self._bare(bare.chunk, pages * bare.kv.page_tokens)
            plan = self._with_staging(plan) if bare.staging_bytes else plan
        plan = replace(plan, kv=replace(plan.kv, pages=pages))

        asked, room = self.budget, self._room(plan)
        slots = self.wanted_slots if self.wanted_expert_bytes <= room else self._slots(room)
        if asked and not any(slots) and asked.amount not in (0, Budget(), Budget(share=0)):
            budget = room if isinstance(asked.amount, int) else min(asked.amount.bytes_of(self.all_expert_bytes), room)
            raise UserError(
                f"{asked.flag} can't take effect: it gets {size(budget)} of {self.memory}, and one expert takes "
                f"{size(min(self.slot_bytes))}; give it more, or pass 0"
            )
        capped = asked.flag if asked and self.wanted_expert_bytes > room else None
        return self._with_slots(replace(plan, experts_capped=capped), slots)

    def _with_slots(self, plan: Plan, slots: list[int]) -> Plan:
        if self.machine.backend.discrete and sum(slots) < LINK_BOUND_SHARE * plan.expert_count:
            rows_per_decode = 2 * self.defaults.rows_per_decode  # misses make a decode step that much dearer
            plan = replace(plan, shared_chunk=plan.chunk, rows_per_decode=rows_per_decode)
        return replace(plan, expert_slots=tuple(slots), expert_bytes=self._bytes_of(slots))

    def _least_pages(self, bare: Plan) -> int:
        """What the flags demand."""
        settings, page_bytes = self.settings, bare.measures.page
        needed = -(-(settings.ctx or 1) // bare.kv.page_tokens)
        if settings.kv_cache is None:
            return needed
        if settings.kv_cache < needed * page_bytes:
            what = f"--ctx {settings.ctx}" if settings.ctx else "one page"
            raise UserError(f"--kv-cache is {size(settings.kv_cache)}, but {what} takes {size(needed * page_bytes)}")
        return settings.kv_cache // page_bytes

    def _pages(self, bare: Plan) -> int:
        room, page_bytes, least = self._room(bare), bare.measures.page, self._least_pages(bare)
        if least * page_bytes > room:
            raise self._no_room(bare, least * page_bytes)
        if self.settings.kv_cache is not None:
            return least
        # Enough for every sequence at full length, but no more than one long context unless the model's is longer.
        contexts = (self.context, LONG_CONTEXT, min(self.context, SHORT_CONTEXT))
        full, long, short = (-(-tokens // bare.kv.page_tokens) for tokens in contexts)
        wanted = min(full * bare.kv.sequences, max(full, long))
        # While experts are short of room, every page costs speed.
        contested = max(room // 24, min(long * page_bytes, room // 4))
        if short * page_bytes <= room // 2:
            contested = max(contested, short * page_bytes)
        return max(least, min(wanted, max(contested, room - self.wanted_expert_bytes) // page_bytes))

    def _no_room(self, bare: Plan, kv_bytes: int) -> UserError:
        settings, free = self.settings, f"{size(self.machine.memory_bytes)} of {self.memory} is free"
        room = self._room(bare)
        if room >= bare.measures.page:
            flag = "--kv-cache" if settings.kv_cache is not None else f"--ctx {settings.ctx}"
            tokens = room // bare.measures.page * bare.kv.page_tokens
            return UserError(
                f"{flag} takes {size(kv_bytes)} of KV, but {free} and the model leaves {size(room)} of it, "
                f"enough for {tokens} tokens"
            )
        if bare.measures.weights >= self.machine.memory_bytes:
            advice = "use a smaller model" + " or --device cpu" * (self.memory == "VRAM")
        else:
            advice = "lower --cache-reserve, --prefill-chunk or --batched-session, or use a smaller model"
        return UserError(
            f"the model doesn't fit: dense weights take {size(bare.measures.weights)}, working memory "
            f"{size(bare.total_bytes - bare.measures.weights)} and the reserve {size(self.reserve_bytes)}, "
            f"but {free}; {advice}"
        )

    def _slots(self, budget: int) -> list[int]:
        """The same share of every pool, rounded down, and then up while the budget lasts."""
        slots = [count * budget // self.all_expert_bytes for count in self.pool_experts]
        for pool, count in enumerate(self.pool_experts):
            if slots[pool] < count and self._bytes_of(slots) + self.slot_bytes[pool] <= budget:
                slots[pool] += 1
        return slots

    def _counted_slots(self, count: int) -> list[int]:
        """So many slots in all, the same share of every pool."""
        ends, total = list(accumulate(self.pool_experts, initial=0)), sum(self.pool_experts)
        return [min(count, total) * end // total - min(count, total) * start // total for start, end in pairwise(ends)]

    def _bytes_of(self, slots: list[int]) -> int:
        return sum(count * nbytes for count, nbytes in zip(slots, self.slot_bytes, strict=True))
