import ctypes
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import files
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness.core.native import compiler, load_library
from harness.core.paths import shipped
from methods.cachegen.entropy import launch, rans
from tests.methods.cachegen.blocks import decoded_symbols, random_symbols
from tests.support.running import needs_x86

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux builds of the tools")

CUDA_ON_HOST = """
#define __global__
static struct { unsigned x, y; } blockIdx, blockDim, threadIdx;
%s
template <typename Argument>
void run_grid(void (*kernel)(Argument), unsigned blocks, unsigned rows, unsigned threads, const void* argument) {
  blockDim.x = threads;
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(*(const Argument*)argument);
}
#define ENTRY(name) \\
  extern "C" void grid_##name(unsigned x, unsigned y, unsigned n, const void* at) { run_grid(name, x, y, n, at); }
ENTRY(rans_guide) ENTRY(rans_encode) ENTRY(rans_decode)
"""


@pytest.mark.slow
@linux_only
def test_the_decoder_stays_in_bounds_under_the_sanitisers(tmp_path):
    flags = ["-std=c++17", "-O1", "-g", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    source, program = Path(__file__).with_name("fuzz_rans.cpp"), tmp_path / "fuzz"
    subprocess.run([*compiler(), *flags, f"-I{shipped('kernels')}", source, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 5_000


@linux_only
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_cuda_source(architecture):
    libraries = {file.name: file.locate() for file in files("nvidia-cuda-nvrtc-cu12")}
    ctypes.CDLL(str(next(path for name, path in libraries.items() if name.startswith("libnvrtc-builtins.so"))))
    nvrtc, program, size = ctypes.CDLL(str(libraries["libnvrtc.so.12"])), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), launch.cuda_source().encode(), b"rans.cu", 0, None, None)

    def fetch(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    options = [option.encode() for option in (*launch.CUDA_OPTIONS, f"--gpu-architecture={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert (status, fetch("ProgramLog").strip(b"\0")) == (0, b"")
    assert all(name in fetch("CUBIN") for name in (b"rans_guide", b"rans_encode", b"rans_decode"))


def test_the_cuda_entry_points_write_the_hosts_bytes(tmp_path, monkeypatch):
    """The CUDA source and its launch code, run here one thread after another through a stand-in for CuPy."""
    cases = [((2, 30, 70), 16, 70), ((1, 9, 160), 9, 64), ((1, 9, 100), 9, 33), ((1, 1, 1), 1, 1)]
    expected = [layout.encode(symbols) for layout, symbols in (random_symbols(*case) for case in cases)]
    source = (CUDA_ON_HOST % launch.cuda_source()).encode()
    command = [*compiler(), "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "grid.so"]
    subprocess.run(command, input=source, check=True)
    library = ctypes.CDLL(str(tmp_path / "grid.so"))

    launched = []

    def kernel(name):
        launched.append(name)
        return lambda grid, block, arguments: library[f"grid_{name}"](*grid, *block, arguments[0].tobytes())

    contexts = SimpleNamespace(Device=nullcontext, ExternalStream=lambda *_: nullcontext())
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=contexts))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(launch, "_gpu_kernel", kernel)
    for module in (launch, rans):
        monkeypatch.setattr(module, "is_gpu", lambda _: True)
    for case, (data, lengths) in zip(cases, expected, strict=True):
        layout, symbols = random_symbols(*case)
        assert all(map(torch.equal, layout.encode(symbols), (data, lengths)))
        assert decoded_symbols(layout, data, lengths).equal(symbols)

    groups = [random_symbols((1, 9, channels), 9, width) for channels, width in [(64, 32), (160, 96), (3, 1)]]
    coded = [(layout, *layout.encode(symbols)) for layout, symbols in groups]
    decoded = rans.decode_all(coded, torch.zeros(1), torch.ones(1, 9))
    launched.clear()
    assert all(values.long().equal(symbols) for values, (_, symbols) in zip(decoded, groups, strict=True))
    assert launched.count("rans_decode") == 1


@needs_x86
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx2"])
def test_narrower_vectors_decode_alike(monkeypatch, flag):
    layout, symbols = random_symbols((2, 30, 160), 16, 64)
    streams = layout.encode(symbols)
    monkeypatch.setattr(launch, "_host_library", lambda: load_library("rans.cpp", [flag]))
    assert decoded_symbols(layout, *streams).equal(symbols)
