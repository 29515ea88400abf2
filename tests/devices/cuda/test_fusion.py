"""A step of one row has kernels of its own, which must give the bits of the others."""

import numpy as np
import pytest

from ds4serve.devices.cuda.launches.fusion import FusedAttention, FusedMoe, fuse
from tests.devices.cuda.test_kernels import EMULATED, TOKENS
from tests.models.runner import Runner

on_kernels = pytest.mark.parametrize(
    "backend", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param(EMULATED, marks=pytest.mark.slow)]
)


@on_kernels
@pytest.mark.parametrize(
    "model", ["tiny_granite", "tiny_deepseek4", "tiny_qwen35", "tiny_flash_next", "tiny_gpt_oss", "tiny_glm"]
)
@pytest.mark.parametrize("resident", [True, False], ids=["resident", "missing"])
def test_fused_steps_give_the_logits_of_a_chunk(request, backend, model, resident):
    with Runner(backend, request.getfixturevalue(model), 4) as runner:
        device, layers = runner.device, runner.experts.layers
        if resident:
            for number, layer in enumerate(layers):
                device.preload(runner.experts, number, range(layer.count))
        else:
            runner.experts = device.expert_cache(layers, [3] * len(runner.experts.slots))
        expected, first = runner.logits(TOKENS[:4]), device.constant(np.zeros(1, np.int32))
        for position, token in enumerate(TOKENS[:4]):
            ops = list(runner.model.forward(rows := runner.rows([token], position), runner.experts))
            assert sum(isinstance(op, FusedMoe) for op in fuse(ops)) == len(layers)
            device.rehearse(ops)
            assert np.array_equal(runner.head(rows, first)[0], expected[position])


@on_kernels
@pytest.mark.parametrize("model", ["tiny_granite", "tiny_qwen35", "tiny_gpt_oss"])
def test_fused_attention_gives_the_logits_of_a_chunk_across_spans(request, backend, model):
    tokens, path = TOKENS[:131], request.getfixturevalue(model)
    with Runner(backend, path, len(tokens)) as runner:
        expected = runner.logits(tokens)
    with Runner(backend, path, len(tokens)) as runner:
        assert any(
            isinstance(op, FusedAttention) for op in fuse(runner.model.forward(runner.rows([0]), runner.experts))
        )
        assert np.array_equal(runner.logits(tokens, [1, 1, 60, 1, 1, 1, 62, 1, 1, 1, 1], whole=True), expected)


def test_attention_is_not_fused_after_the_step_has_written_its_cache(tiny_granite):
    """The fused kernel reads the cache before the kernels in front of it have ended."""
    with Runner("reference", tiny_granite, 4) as runner:
        ops = list(runner.model.forward(runner.rows([0]), runner.experts))
        assert sum(isinstance(op, FusedAttention) for op in fuse(ops + ops)) == len(runner.experts.layers)
