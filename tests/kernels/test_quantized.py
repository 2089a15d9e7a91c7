"""The format of quantised weights, and every build's integer product against plain torch."""

import pytest
import torch
from helpers import close
from torch.nn import functional as F

from read_twice.kernels.layer_ops.native import dense_native
from read_twice.kernels.quantized.format import Packing, pack_weight, unpack_rows, unpack_weight
from read_twice.kernels.quantized.op import quantized_dense, quantized_linear, rounded_inputs

both_widths = pytest.mark.parametrize("bits", [8, 4])


def packed(bits, inputs, outputs):
    weight, packing = torch.randn(outputs, inputs), Packing(bits, inputs, outputs)
    return weight, pack_weight(weight, bits), packing


@pytest.mark.parametrize(("bits", "error"), [(8, 0.009), (4, 0.085)])
def test_unpacking_gives_back_nearly_the_weight(bits, error):
    for inputs, outputs in ((256, 1100), (70, 19)):
        weight, stored, packing = packed(bits, inputs, outputs)
        found, rows = unpack_weight(stored, packing), torch.tensor([[outputs - 1, 0], [17, 17]])
        assert stored.shape == packing.shape
        assert (found - weight).norm() < error * weight.norm()
        assert torch.equal(unpack_rows(stored, packing, rows), found[rows])
    assert not unpack_weight(pack_weight(torch.zeros(19, 70), bits), packing).any()


def test_the_bytes_lie_as_described():
    weight = torch.zeros(32, 64)
    weight[18, 37], weight[18, 53] = -8.0, 4.0  # tile 1, output 2; group 1, run 1, input 1, and 16 inputs later
    eight, four = pack_weight(weight, 8)[1], pack_weight(weight, 4)[1]
    assert eight[64 + 512 + 64 + 2 * 4 + 1] == 128 - 127
    assert eight[:64].view(torch.float32)[2] == 8 / 127
    assert four[64 + 256 + 64 + 2 * 4 + 1] == 0 | 12 << 4
    assert four[:64].view(torch.bfloat16)[16 + 2] == 1


@both_widths
def test_the_integer_product(bits, build):
    for rows, inputs, outputs in (
        (1, 576, 131),
        (1, 5, 3),
        (7, 70, 48),
        (9, 96, 200),
        (15, 70, 35),
        (261, 33, 17),
        (99, 1700, 5),
    ):
        (_, stored, packing), bias = packed(bits, inputs, outputs), torch.randn(outputs)
        x = torch.randint(-127, 128, (rows, inputs)).float()
        x[:, ::32] = 127  # so that rounding changes nothing
        x *= 2.0 ** torch.randint(-3, 4, (rows, 1))
        found = dense_native(x, quantized_dense(stored, bias, packing))
        close(found, F.linear(x, unpack_weight(stored, packing), bias), 1e-5)
        x = torch.randn(rows, inputs)
        found = dense_native(x, quantized_dense(stored, None, packing))
        close(found, F.linear(rounded_inputs(x), unpack_weight(stored, packing)), 2e-3)
        assert torch.equal(found[-1:], dense_native(x[-1:], quantized_dense(stored, None, packing)))


@both_widths
def test_the_largest_products_do_not_saturate_and_a_nan_spreads(bits, build):
    weight = torch.tensor([1.0, -1.0])[:, None].expand(2, 64)
    x = torch.tensor([1.0, -1.0, 0.0, 1.0])[:, None].repeat(1, 64)
    x[3, 40], stored, packing = torch.nan, pack_weight(weight, bits), Packing(bits, 64, 2)
    found = dense_native(x, quantized_dense(stored, None, packing))
    close(found[:3], F.linear(x[:3], unpack_weight(stored, packing)), 1e-6)
    assert found[3].isnan().all()


@both_widths
def test_gradients_pass_through_without_keeping_a_float_weight(bits):
    (_, stored, packing), x = packed(bits, 70, 19), torch.randn(2, 3, 70, requires_grad=True)
    found, expected = quantized_linear(x, stored, None, packing), F.linear(x, unpack_weight(stored, packing))
    assert [tensor.dtype for tensor in found.grad_fn.saved_tensors] == [torch.uint8]
    close(found, expected)
    close(*(torch.autograd.grad(output.square().sum(), x)[0] for output in (found, expected)))


def test_bytes_of_another_size_never_reach_native_code():
    _, stored, packing = packed(8, 70, 19)
    with pytest.raises(ValueError, match="contiguous bytes"):
        quantized_dense(stored, None, packing._replace(outputs=33))


@both_widths
def test_the_largest_products_do_not_saturate(bits, build):
    _, stored, packing = packed(bits, 64, 16)
    stored[:, packing.scale_bytes :] = 255
    x = torch.tensor([[1.0], [-1.0]]).repeat(3, 64)
    close(dense_native(x, quantized_dense(stored, None, packing)), F.linear(x, unpack_weight(stored, packing)), 1e-5)


@both_widths
def test_a_nan_weight_stays_one(bits):
    weight = torch.randn(3, 64)
    weight[1, 40] = torch.nan
    assert unpack_weight(pack_weight(weight, bits), Packing(bits, 64, 3)).isnan().any(1).tolist() == [
        False,
        True,
        False,
    ]
