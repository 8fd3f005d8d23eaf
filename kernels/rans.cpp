// The host's entry points to the entropy coder.
#include "rans.h"

using rans::Index;

constexpr int kLanes = 16;  // their outputs fill a cache line

extern "C" void rans_guide(const rans::Job* job, int threads) {
#pragma omp parallel for num_threads(threads)
  for (Index table = 0; table < job->tables; ++table) rans::build_guide(*job, table);
}

extern "C" void rans_encode(const rans::Job* job, int threads) {
  const Index streams = rans::streams(*job);
#pragma omp parallel for num_threads(threads) schedule(dynamic, kLanes)
  for (Index stream = 0; stream < streams; ++stream) rans::encode_stream(*job, stream);
}

extern "C" void rans_decode(const rans::Job* job, int threads) {
  const Index per_segment = (job->width + kLanes - 1) / kLanes, tiles = job->planes * rans::segments(*job) * per_segment;
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index lane = tile % per_segment * kLanes;
    const int count = (int)rans::least(kLanes, job->width - lane);
    rans::decode_streams<kLanes>(*job, tile / per_segment * job->width + lane, count);
  }
}
