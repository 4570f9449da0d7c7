"""The CPU's kernels for quantized weights, experts and norms of slices, against the reference."""

import itertools
from dataclasses import replace

import pytest
import torch

from rayllm.kernels.cpu.jit import HAS_PAIRS, HAS_VNNI
from rayllm.kernels.cpu.kernels import CpuKernels
from rayllm.kernels.moe import Routing
from rayllm.kernels.quantized import Quantized, quantize, regroup
from tests.support.quantized import FORMATS, REFERENCE, assert_near, make_experts, make_weight, routed_experts

CPU = CpuKernels(torch.float32)
ALL = [*FORMATS, "int8 narrow"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tolerance(name):
    if name == "int8 narrow" and (HAS_VNNI or HAS_PAIRS):  # activations are rounded to 8 or 16 bits
        return 0.03 if HAS_VNNI else 2e-4
    return 1e-5


def assert_same_in_any_batch(operation, *inputs):
    whole = operation(*inputs)
    for size in 1, 5, 16:
        assert torch.equal(torch.cat([*map(operation, *(each.split(size) for each in inputs))]), whole)


@pytest.mark.parametrize("name", ALL)
def test_matmuls_match_the_reference_at_any_shape(name):
    shapes = [(2, 1), (30, 33), (128, 128), (202, 331)]
    for (outputs, inputs), (activation, gated) in itertools.product(shapes, [(None, 0), ("gelu", 0), ("silu", 1)]):
        arguments = make_weight(name, outputs, inputs), torch.randn(outputs), activation, bool(gated)
        ours, theirs = CPU.linear(*arguments), REFERENCE.linear(*arguments)
        for rows in 0, 1, 7, 700:
            x = torch.randn(rows, inputs)
            torch.testing.assert_close(ours(x), theirs(x), atol=3 * tolerance(name), rtol=3 * tolerance(name))


@pytest.mark.parametrize("name", ALL)
def test_a_row_has_the_same_bits_in_any_batch(name):
    matrix = CPU.linear(make_weight(name, 150, 200), None, "silu", True)
    assert_same_in_any_batch(matrix, torch.randn(41, 200))


@pytest.mark.skipif(not HAS_VNNI, reason="needs VNNI")
def test_activations_are_rounded_in_blocks_so_an_outlier_spoils_only_its_own():
    weight, x = make_weight("int8 narrow", 70, 96), torch.randint(-126, 127, (9, 3, 32)).float()
    x[:, :, 5] = 127
    x = (x * torch.tensor([2.0**-6, 2.0**-4, 0.0])[:, None]).flatten(1)  # each block is exact at its own scale
    assert_near(CPU.linear(weight)(x), REFERENCE.linear(weight)(x), 1e-6)


def test_the_largest_integer_products_do_not_overflow_and_an_outlier_spoils_no_other_group():
    weight = Quantized("int8", torch.full((3, 1100), 128, dtype=torch.uint8), torch.ones(3, 1), None, 1100, 1100)
    weight = replace(weight, narrow_inputs=True)
    x = torch.ones(2, 1100) * torch.tensor([[1.0], [-1.0]])
    assert_near(CPU.linear(weight)(x), REFERENCE.linear(weight)(x), 1e-5)
    weight.qweight[:, :256], x[:, 0] = 0, 1e9
    assert_near(CPU.linear(weight)(x), REFERENCE.linear(weight)(x), 1e-5)


@pytest.mark.parametrize("name", ["int8 narrow", "fp8", "int4 scattered"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_and_no_other(name, bad):
    x = torch.randn(3, 70)
    x[1, 40] = bad
    assert CPU.linear(make_weight(name, 20, 70))(x).isfinite().sum(1).tolist() == [20, 0, 20]


def test_every_fp8_value_is_dequantized_exactly():
    qweight = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)[:, None]
    weight = Quantized("fp8", qweight, torch.ones(254, 1), None, 32, 1)
    assert torch.equal(CPU.linear(weight)(torch.ones(1, 1)), qweight.view(torch.float8_e4m3fn).float().T)


@pytest.mark.parametrize("name", ["int8", "int8 narrow"])
def test_an_int8_head_serves_as_the_embedding(name):
    weight, ids = make_weight(name, 203, 75), torch.tensor([202, 0, 64, 64, 17], dtype=torch.int32)
    rows = CPU.linear(weight).rows(ids)
    assert rows.is_contiguous()
    assert torch.equal(rows, weight.dense()[ids])
    with pytest.raises(IndexError, match="0 to 202"):
        CPU.linear(weight).rows(ids + 1)


@pytest.mark.parametrize(("kind", "group", "error"), [("int8", None, 0.01), ("fp8", None, 0.035), ("int4", 32, 0.13)])
def test_quantizing_stays_near_and_keeps_a_row_of_zeros(kind, group, error):
    weight = torch.randn(5000, 300) * torch.logspace(-6, 3, 5000)[:, None]
    assert_near(quantize(weight, kind, group).dense(), weight, error * 1.2)
    assert not quantize(torch.zeros(2, 40), kind, group).dense().any()


@pytest.mark.parametrize(
    ("groups", "size", "columns"),
    [
        (torch.arange(256) // 128, 128, 256),
        (torch.arange(64, 384) // 128, 64, 320),
        (torch.arange(0, 300) // 128, 128, 300),
        (torch.arange(112, 200) // 128, 32, 128),
        (torch.arange(256).flip(0) // 128, 128, 256),
    ],
)
def test_groups_that_a_shard_cuts_or_gptq_scatters_keep_their_values(groups, size, columns):
    qweight, zeros = (torch.randint(16, (4, width), dtype=torch.uint8) for width in (len(groups), 3))
    scales = torch.rand(4, 3)
    weight = regroup("int4", qweight, scales, zeros, groups)
    assert (weight.group, weight.qweight.shape[1]) == (size, columns)
    assert torch.equal(weight.dense(), (qweight.float() - zeros[:, groups]) * scales[:, groups])


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int8 narrow", "fp8 blocks", "int4 scattered"])
def test_experts_match_the_reference_and_give_a_token_the_same_bits_in_any_batch(name):
    for count, routing in (8, Routing(2, True)), (21, Routing(5, False)), (2, Routing(2, False)):
        arguments = make_experts(name, count, 72, 100, routing)
        x, logits, experts = torch.randn(50, 72), torch.randn(50, count), routed_experts(CPU, *arguments)
        assert_near(experts(x, logits), routed_experts(REFERENCE, *arguments)(x, logits), tolerance(name))
        assert_same_in_any_batch(experts, x, logits)


def test_a_token_with_broken_logits_fails_alone():
    experts = routed_experts(CPU, *make_experts("float32", 4, 16, 16))
    x, logits = torch.randn(4, 16), torch.randn(4, 4)
    healthy = experts(x, logits)
    logits[1], logits[2] = torch.nan, -torch.inf
    found = experts(x, logits)
    assert torch.equal(found[[0, 3]], healthy[[0, 3]])
    assert found[1:3].isnan().all()


@pytest.mark.parametrize(("slices", "size", "width"), [(5, 24, 150), (1, 70, 70)])
def test_slices_are_normed_in_place_and_the_rest_is_left(slices, size, width):
    gains, ours = torch.randn(slices, size), torch.randn(9, width)
    theirs = ours.clone()
    CPU.slice_norm(gains, 0.01)(ours)
    REFERENCE.slice_norm(gains, 0.01)(theirs)
    torch.testing.assert_close(ours, theirs)
