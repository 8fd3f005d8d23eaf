# mypy: disable-error-code="no-untyped-def"
"""Matmul on int8 or NF4 weights, dequantised in registers. model/codes.py describes the bytes."""

import torch
import triton
import triton.language as tl

from harness.engine.cuda.launch import launch
from harness.engine.model import codes as coding
from harness.engine.model.codes import Codes, QuantisedLinear
from harness.engine.self_check import differs

BLOCK = tl.constexpr(coding.BLOCK)
_SMALL_TILE_MAX_TOKENS = 64  # up to here the product is memory-bound
_MAX_ERROR = 0.02


@triton.jit
def expand_codes(codes, scales, levels, rows, ins, mask, IN_SIZE: tl.constexpr):
    """[ins, rows]: the dequantised weights at those inputs and output rows, in float32."""
    BLOCKS: tl.constexpr = (IN_SIZE + BLOCK - 1) // BLOCK
    ins = ins[:, None]
    first_blocks = rows.to(tl.int64)[None, :] * BLOCKS
    if codes.dtype.element_ty == tl.int8:
        values = tl.load(codes + first_blocks * BLOCK + ins, mask, 0).to(tl.float32)
    else:
        HALF: tl.constexpr = BLOCK // 2
        pairs = tl.load(codes + (first_blocks + ins // BLOCK) * HALF + ins % HALF, mask, 0).to(tl.int32)
        values = tl.load(levels + ((pairs >> (ins % BLOCK // HALF * 4)) & 15))
    return values * tl.load(scales + first_blocks + ins // BLOCK, mask, 0)


@triton.jit(do_not_specialize=["tokens"])
def coded_product(
    states,
    codes,
    scales,
    levels,
    products,
    tokens,
    IN_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    IN_BLOCK: tl.constexpr,
):
    rows = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outs = tl.program_id(0) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
    is_out = (outs < OUT_SIZE)[None, :]
    total = tl.zeros([TILE, OUT_BLOCK], tl.float32)
    for start in range(0, IN_SIZE, IN_BLOCK):
        ins = start + tl.arange(0, IN_BLOCK)
        left = tl.load(states + rows * IN_SIZE + ins[None, :], (rows < tokens) & (ins < IN_SIZE)[None, :], 0)
        right = expand_codes(codes, scales, levels, outs, ins, (ins < IN_SIZE)[:, None] & is_out, IN_SIZE)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    own_products = products + rows * OUT_SIZE + outs[None, :]
    tl.store(own_products, total.to(products.dtype.element_ty), (rows < tokens) & is_out)


def multiply(states: torch.Tensor, weights: Codes) -> torch.Tensor:
    """As `F.linear`, with no bias."""
    out_size, in_size = weights.shape
    states = states.contiguous()
    products = states.new_empty(*states.shape[:-1], out_size)
    tokens = states.numel() // in_size
    # Few tokens take narrow blocks of outputs, so that there are enough programs to fill the GPU.
    tile, out_block, in_block, warps = (16, 16, 256, 4) if tokens <= _SMALL_TILE_MAX_TOKENS else (128, 128, 32, 8)
    launch(
        coded_product,
        (-(-out_size // out_block), -(-tokens // tile)),
        *(states, weights.codes, weights.scales, coding.nf4_levels(states.device), products, tokens),
        IN_SIZE=in_size,
        OUT_SIZE=out_size,
        TILE=tile,
        OUT_BLOCK=out_block,
        IN_BLOCK=in_block * 2 // max(states.itemsize, 2),
        num_warps=warps,
        num_stages=3,
    )
    return products


def serve_quantised_linears(model: torch.nn.Module) -> None:
    """Raises RuntimeError, with the model unchanged, unless both sizes of tile agree with torch on this GPU."""
    linears = [module for module in model.modules() if isinstance(module, QuantisedLinear)]
    for tokens in (1, _SMALL_TILE_MAX_TOKENS + 1) if linears else ():
        codes = linears[0].codes
        generator = torch.Generator().manual_seed(0)
        states = torch.randn(tokens, codes.inputs, generator=generator).to(codes.device, codes.dtype)
        if differs(multiply(states, codes), linears[0].product(states, codes), _MAX_ERROR):
            raise RuntimeError("the product with quantised weights differs from torch's")
    for linear in linears:
        linear.product = multiply
