// The host's entry points to the entropy coder.
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "rans.h"

using rans::Index;

namespace {

#if defined(__AVX2__)
#if defined(__AVX512F__)
constexpr int kVectorLanes = 16;
#else
constexpr int kVectorLanes = 8;
#endif

struct VectorLanes {
  static constexpr int kCount = kVectorLanes;
  typedef unsigned Words __attribute__((vector_size(4 * kCount)));
  typedef int Integers __attribute__((vector_size(4 * kCount)));

  template <int kStride>
  static RANS_FUNCTION Words gather(const void* base, Words at) {
#if defined(__SANITIZE_ADDRESS__)  // it cannot see inside a gather instruction, so these are the same loads one by one
    Words words = {};
    for (int lane = 0; lane < kCount; ++lane) {
      unsigned word;
      std::memcpy(&word, (const char*)base + (Index)(int)at[lane] * kStride, sizeof word);
      words[lane] = word;
    }
    return words;
#elif defined(__AVX512F__)
    return (Words)_mm512_i32gather_epi32((__m512i)at, base, kStride);
#else
    return (Words)_mm256_i32gather_epi32((const int*)base, (__m256i)at, kStride);
#endif
  }

  static RANS_FUNCTION bool any(Words words) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
#else
    return !_mm256_testz_si256((__m256i)words, (__m256i)words);
#endif
  }

  static RANS_FUNCTION Words load(const int* at) {
    Words words;
    std::memcpy(&words, at, sizeof words);
    return words;
  }

  static RANS_FUNCTION Words two_shorts(const unsigned short* base, Words at) { return gather<2>(base, at); }

  static RANS_FUNCTION Words two_bytes(const unsigned char* base, Words at) {
    const Words four = gather<1>(base, at);
    return (four & 0xff) << 8 | (four >> 8 & 0xff);
  }

  static RANS_FUNCTION void store(float* at, Words integers, float scale) {
    typedef float Floats __attribute__((vector_size(4 * kCount)));
    const Floats values = __builtin_convertvector((Integers)integers, Floats) * scale;
    std::memcpy(at, &values, sizeof values);
  }
};
#else
typedef rans::OneLane VectorLanes;
#endif

constexpr Index kTile = 32;  // streams decoded together: enough independent work to hide the loads' latency

}  // namespace

extern "C" void rans_guide(const rans::Job* job, int threads) {
#pragma omp parallel for num_threads(threads)
  for (Index table = 0; table < job->tables; ++table) rans::build_guide(*job, table);
}

extern "C" void rans_encode(const rans::Job* job, int threads) {
  const Index streams = rans::streams(*job);
#pragma omp parallel for num_threads(threads) schedule(dynamic, kTile)
  for (Index stream = 0; stream < streams; ++stream) rans::encode_stream(*job, stream);
}

extern "C" void rans_decode(const rans::Job* job, int threads) {
  const Index per_segment = (job->width + kTile - 1) / kTile, tiles = job->planes * rans::segments(*job) * per_segment;
  const Index longer = job->channels % job->width;  // this many streams of a segment have a channel more
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index lane = tile % per_segment * kTile, first = tile / per_segment * job->width + lane;
    const Index count = rans::least(kTile, job->width - lane);
    if (count == kTile && (longer <= lane || longer >= lane + kTile)) {
      rans::decode_streams<VectorLanes, kTile / VectorLanes::kCount>(*job, first);
    } else {
      for (Index stream = first; stream < first + count; ++stream) rans::decode_streams<rans::OneLane, 1>(*job, stream);
    }
  }
}
