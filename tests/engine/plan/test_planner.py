"""Memory plans for full-size models, made from their headers alone."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4serve.bench.synthetic import synthetic_headers, synthetic_model
from ds4serve.devices.backends import footprint
from ds4serve.devices.cuda.driver.card import CONTEXT_BYTES
from ds4serve.devices.ops.dense import Embedding
from ds4serve.devices.reference.device import ReferenceDevice
from ds4serve.engine.plan.host_ram import HostRam
from ds4serve.engine.plan.machine import Share, preview
from ds4serve.engine.plan.planner import Machine, plan_memory, shrink
from ds4serve.engine.runner.runner import Runner
from ds4serve.errors import UserError
from ds4serve.models.architectures import Architecture
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import Tensor
from tests import tiny_models

MIB, GIB = 1 << 20, 1 << 30
FLASH, FLASH_EXPERTS = "deepseek-v4-flash", 43 * 256


class Unwritten(Tensor):
    """Checking a header reads the hash layers' tables, and nothing else."""

    def values(self):
        return np.broadcast_to(np.arange(self.shape[1], dtype=np.int32), self.shape)


@cache
def header(shape, experts=None):
    model, path = synthetic_model(shape, experts=experts), Path("model.gguf")
    tensors = {new.name: Unwritten(new.name, new.type, new.shape, path, 0) for new in model.tensors()}
    return Architecture(ModelFile((path,), model.metadata(), tensors)), sum(t.nbytes for t in tensors.values())


def plan(shape, gib, kind="cuda", ram_gib=None, experts=None, disk=(), **flags):
    architecture, file_bytes = header(shape, experts)
    if kind == "cuda":
        machine = Machine(kind, int(gib * GIB) - CONTEXT_BYTES, 1, HostRam(file_bytes, ram_gib and ram_gib * GIB))
    else:
        machine = Machine(kind, int(gib * GIB), **dict(disk))
    made = plan_memory(architecture, EngineSettings(**flags), footprint(kind), machine)
    assert made.total_bytes + made.reserve_bytes <= machine.memory_bytes
    assert made.kv.pages * made.kv.page_tokens >= made.context
    return made


def test_an_80_gb_card_gives_most_of_its_memory_to_flashs_experts():
    made = plan(FLASH, 79.6, ram_gib=120)
    assert made.expert_bytes > 0.75 * 79.6 * GIB and made.context >= 320_000 and made.chunk == 4096


@pytest.mark.parametrize("gib", [22.5, 24, 32, 96])
def test_smaller_and_larger_cards_offer_at_least_128k_of_context(gib):
    made = plan(FLASH, gib)
    assert made.context >= 131072 and made.expert_bytes > 4 * GIB


@pytest.mark.parametrize(("shape", "gb"), [("qwen3.6-35b-a3b", 8), ("qwen3.8-flash-next", 16)])
def test_a_small_card_offers_32k_of_context_and_keeps_most_of_its_room_for_experts(shape, gb):
    made = preview(synthetic_headers(shape), EngineSettings(), gb * 10**9, 128 * GIB)
    assert made.context >= 32768 and made.expert_bytes > 2 * made.kv_bytes


@pytest.mark.parametrize(("share", "tokens"), [("80%", 1024), ("53.5%", 4096), ("0", 4096)])
def test_chunks_beside_streams_are_shorter_only_where_that_shortens_their_wait(share, tokens):
    assert plan(FLASH, 80, expert_cache=share).shared_chunk == tokens


@pytest.mark.parametrize(
    ("kind", "flags", "prefetches"),
    [
        ("cuda", {}, True),
        ("cuda", {"prefetch": False}, False),
        ("cuda", {"ram_gib": 60}, False),
        ("cuda", {"ssd_streaming": True, "ram_gib": 200}, False),
        ("cpu", {}, False),
        ("reference", {}, False),
    ],
)
def test_decode_prefetches_only_on_a_gpu_whose_model_is_pinned_whole(kind, flags, prefetches):
    assert plan(FLASH, 80, kind, **flags).workload.prefetch == prefetches


def test_flashs_kv_costs_6880_bytes_a_token_and_the_plan_says_so():
    made = plan(FLASH, 24)
    assert made.kv_bytes_for(1 << 20) == 6880 << 20
    assert any("128k take 860.0 MiB, 1M 6.72 GiB" in line for line in made.lines())


def test_a_context_of_a_million_tokens_needs_little_more_scratch():
    assert plan(FLASH, 80, ctx=1 << 20).scratch_bytes - plan(FLASH, 80, ctx=1 << 15).scratch_bytes < GIB


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_granite_is_resident_in_4_gb_without_staging(kind):
    made = plan("granite", 4e9 / GIB, kind)
    assert (made.expert_slots, made.staging_bytes) == ((24 * 32,), 0) and made.context >= 8192


def test_on_the_cpu_granite_takes_its_file_its_kv_and_little_else():
    made = plan("granite", 64, "cpu")
    assert made.context == 131072 and made.total_bytes - made.kv_bytes - header("granite")[1] < 250e6


@pytest.mark.parametrize(("budget", "slots"), [("0", 0), ("25%", 2752), ("53.5%", 5889), ("675MiB", 100)])
def test_the_expert_cache_gets_what_it_is_given(budget, slots):
    made = plan(FLASH, 80, expert_cache=budget)
    assert made.expert_slots == (slots,) and made.staging_bytes > 0 and not made.experts_capped


def test_a_cache_as_large_as_the_card_is_capped_and_the_plan_says_so():
    made = plan(FLASH, 80, expert_cache="80GiB")
    assert made.expert_slots == plan(FLASH, 80).expert_slots
    assert any("--expert-cache capped" in line for line in made.lines())


def test_each_layout_gets_the_same_share():
    assert plan(FLASH, 80, experts="mixed", expert_cache="50%").expert_slots == (37 * 128, 6 * 128)


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
@pytest.mark.parametrize(("count", "slots"), [(0, (0, 0)), (1, (0, 1)), (4300, (3700, 600)), (4301, (3700, 601))])
def test_a_count_of_experts_is_shared_among_the_layouts(kind, count, slots):
    assert plan(FLASH, 80, kind, experts="mixed", ssd_streaming_cache_experts=count).expert_slots == slots


@pytest.mark.parametrize(("gib", "capped"), [(128, False), (64, True)])
def test_ds4s_command_line_works_on_the_cpu(gib, capped):
    flags = {"ssd_streaming_cache_experts": 7000, "ctx": 32768, "prefill_chunk": 1024, "batched_session": 4}
    made = plan(FLASH, gib, "cpu", experts="q4", ssd_streaming=True, **flags)
    assert made.workload.streaming.direct and (made.expert_slots == (7000,)) != capped
    assert any("--ssd-streaming-cache-experts capped to fit" in line for line in made.lines()) == capped


@pytest.mark.parametrize(
    ("gib", "flags", "direct", "said"),
    [
        (64, {}, True, "direct reads, as the experts don't fit in RAM"),
        (64, {"expert_cache": "10%"}, True, "direct reads, as the experts don't fit in RAM"),
        (64, {"expert_read": "plain"}, False, "through the page cache, as --expert-read asks"),
        (64, {"disk": {"direct_reads": False}}, False, "don't fit in RAM; through the page cache, since"),
        (64, {"ssd_streaming": True, "disk": {"file_in_ram": True}}, False, "lies in RAM"),
        (128, {"expert_cache": "10%"}, False, "through the page cache"),
        (128, {"expert_cache": "10%", "ssd_streaming": True}, True, "as --ssd-streaming asks"),
        (128, {"expert_cache": "10%", "expert_read": "direct"}, True, "as --expert-read asks"),
    ],
)
def test_the_plan_says_how_misses_are_read_and_why(gib, flags, direct, said):
    made = plan(FLASH, gib, "cpu", **flags)
    assert made.workload.streaming.direct == direct and 0 < made.staging_bytes <= 256 * MIB
    assert any(line.startswith("Misses: ") and said in line for line in made.lines())


@pytest.mark.parametrize(("shape", "kind"), [(FLASH, "cuda"), ("granite", "cuda"), ("granite", "cpu")])
def test_shrinking_frees_a_quarter_of_the_cache_even_if_staging_must_be_added(shape, kind):
    made = plan(shape, 24, kind)
    smaller = shrink(made, header(shape)[0], EngineSettings(), footprint(kind))
    assert smaller.staging_bytes and smaller.kv == made.kv
    assert made.total_bytes - smaller.total_bytes == pytest.approx(made.expert_bytes / 4, rel=0.01)


def test_a_model_that_keeps_nothing_in_pages_has_a_plan(tmp_path):
    file = ModelFile.open(tiny_models.write_deepseek4(tmp_path / "windows.gguf", layers=1, hash_layers=1))
    assert preview(file, EngineSettings(device="cpu", ctx=256), ram_bytes=4 * GIB).context == 256


def test_the_kv_budget_cuts_the_context():
    assert plan("granite", 24, kv_cache="96MiB").context == 96 * MIB // (24 * 2 * 8 * 64 * 2)


def test_without_a_prefix_cache_there_are_no_snapshots():
    assert (
        plan(FLASH, 24, prefix_cache=False, draft="none").state_slots == 8 < plan(FLASH, 24, draft="none").state_slots
    )


@pytest.mark.parametrize(
    ("gib", "flags", "cause"),
    [
        (6, {}, "dense weights take 7.*--device cpu"),
        (24, {"ctx": 1 << 21}, "--ctx 2097152 is more than the model's context of 1048576"),
        (16, {"ctx": 1 << 20}, "--ctx 1048576 takes 6.72 GiB"),
        (24, {"kv_cache": "30GiB"}, "--kv-cache takes 30.00 GiB"),
        (24, {"kv_cache": "1KiB"}, "--kv-cache is 1.0 KiB, but one page"),
        (24, {"kv_cache": "100MiB", "ctx": 131072}, "--kv-cache is 100.0 MiB, but --ctx 131072 takes 860.0 MiB"),
        (24, {"cache_reserve": "20GiB"}, "the reserve 20.00 GiB.*--cache-reserve"),
        (12, {"prefill_chunk": 32768}, "--prefill-chunk"),
        (24, {"expert_cache": "5892B"}, "--expert-cache can't take effect"),
        (24, {"expert_cache": "0", "ssd_streaming_cache_experts": 1}, "both set the cache's size"),
        (24, {"kind": "reference", "ssd_streaming": True}, "--ssd-streaming is for streaming from disk"),
        (24, {"kind": "cpu", "host_cache": "1GiB"}, "--host-cache is the RAM behind a GPU"),
        (24, {"kind": "reference", "disk_timeout": 5}, "--disk-timeout is for streaming from disk"),
        (24, {"kind": "cpu", "expert_read": "direct", "disk": {"direct_reads": False}}, "refuses O_DIRECT"),
    ],
)
def test_what_cannot_fit_is_refused_in_one_line_that_names_the_cause(gib, flags, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        plan(FLASH, gib, **flags)
    assert "\n" not in str(refusal.value)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(["cuda", "cpu"]),
    st.floats(0.7, 5),
    st.fixed_dictionaries(
        {},
        optional={
            "ctx": st.integers(2, 40000),
            "prefill_chunk": st.integers(1, 8192),
            "batched_session": st.integers(1, 64),
            "expert_cache": st.sampled_from(["0", "3%", "99.9%", "100%", "1GiB"]),
            "cache_reserve": st.integers(0, GIB),
            "kv_cache": st.integers(0, 2 * GIB),
        },
    ),
)
def test_any_plan_fits_and_obeys_its_flags(kind, gib, flags):
    try:
        made = plan("granite", gib, kind, **flags)
    except UserError as refusal:
        assert "--" in str(refusal)
        return
    assert made.context == flags.get("ctx", made.context) and made.kv_bytes <= flags.get("kv_cache", math.inf)
    streams = made.expert_slots != (24 * 32,)
    assert made.staging_bytes == streams * footprint(kind).staging_bytes(header("granite")[0].experts, made.workload)
    assert made.shared_chunk <= made.chunk <= flags.get("prefill_chunk", 4096)


@pytest.mark.parametrize("name", ["tiny_deepseek4", "tiny_qwen35", "tiny_flash_next", "tiny_gpt_oss", "tiny_glm"])
def test_the_plan_counts_every_buffer_that_the_engine_allocates(request, name):
    allocated = []

    class Counting(ReferenceDevice):
        def buffer(self, shape, dtype=np.float32):
            allocated.append(math.prod(shape) * np.dtype(dtype).itemsize)
            return super().buffer(shape, dtype)

        def embedding(self, tensor):  # the other back ends leave it in the file
            return Embedding(tensor)

    file = ModelFile.open(request.getfixturevalue(name))
    made = preview(file, EngineSettings(device="reference"), ram_bytes=4 * GIB)
    Runner(Counting(), Architecture(file), made, kv_rounding=True)
    planned = made.total_bytes - made.expert_bytes - made.workload.scratch_bytes
    assert 0 <= planned - sum(allocated) < 64 * len(allocated)


def test_a_replica_plans_within_its_share(tiny_granite):
    file, share = ModelFile.open(tiny_granite), Share(vram=0.25, ram_bytes=2 * GIB)
    assert preview(file, EngineSettings(), 24 * GIB, share=share).machine.memory_bytes == 6 * GIB - CONTEXT_BYTES
    assert preview(file, EngineSettings(device="cpu"), None, 8 * GIB, share).machine.memory_bytes == 2 * GIB


def test_a_named_card_can_be_planned_for_on_any_machine(tiny_granite):
    lines = preview(ModelFile.open(tiny_granite), EngineSettings(), vram_bytes=24 * GIB).lines()
    assert lines[0].startswith("VRAM") and any("48 of 48 experts" in line for line in lines)
