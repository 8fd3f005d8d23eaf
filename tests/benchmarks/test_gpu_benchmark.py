from benchmarks import gpu
from tests.support.tiny import FAMILIES


def test_the_gpu_benchmark_s_points_run_on_a_cpu(tmp_path):
    points = [point for point in (*gpu.DENSE_POINTS, *gpu.MOE_POINTS) if "compile" not in point]
    found = list(gpu.compare("tiny", ("qwen2_moe", FAMILIES["qwen2_moe"]), 700, points, tmp_path, device="cpu"))
    assert len(found) == 2 + 3 * len(points)
    assert all(comparison.ours > 0 and comparison.peer > 0 for comparison in found)
