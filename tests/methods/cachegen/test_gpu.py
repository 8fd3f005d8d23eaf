import pytest
import torch

from methods.cachegen import CacheGen
from methods.cachegen.coder import Coder
from methods.cachegen.training.fit import cached_basis
from tests.methods.cachegen.blocks import coder_for, decoded_symbols, joined, random_block, random_symbols
from tests.support.running import load_engine, random_prompt

pytestmark = pytest.mark.gpu


def test_the_gpu_writes_the_hosts_bytes_on_torchs_current_stream():
    host, expected = random_symbols((3, 700, 300), 256, 130)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would run before its input exists
        layout, symbols = random_symbols((3, 700, 300), 256, 130, device="cuda")
        streams = layout.encode(symbols)
        assert all(ours.cpu().equal(theirs) for ours, theirs in zip(streams, host.encode(expected), strict=True))
        assert decoded_symbols(layout, *streams).cpu().equal(expected)


@pytest.mark.parametrize("codec", ["released", "paper", "uniform"])
def test_either_device_reads_the_others_stream(codec):
    block, host, gpu = random_block(300), coder_for(codec), coder_for(codec, device="cuda")
    if codec != "paper":  # its steps come from a sum, whose order differs
        assert gpu.encode(block) == host.encode(block)
    for data in (host.encode(block), gpu.encode(block)):
        assert gpu.decode(data).keys.is_cuda
        assert joined(gpu.decode(data)).cpu().equal(joined(host.decode(data)))


def test_a_basis_fitted_on_the_gpu_serves_both(tiny_model, engine_for, short_text):
    engine = load_engine(tiny_model(), device="cuda", dtype="bfloat16")
    settings = CacheGen("transform", 4, basis=str(cached_basis(engine, short_text)))
    gpu, host = Coder.for_engine(engine, settings), Coder.for_engine(engine_for(), settings)
    block = engine.encode(random_prompt(300))
    data, exact = gpu.encode(block), joined(block).float().cpu()
    for decoded in (gpu.decode(data), host.decode(data)):
        assert (joined(decoded).cpu() - exact).norm() < 0.1 * exact.norm()
