// Feeds the decoder sound and damaged jobs. Every buffer has its exact size, so a sanitiser sees any stray access.
#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include "rans.cpp"

static std::mt19937_64 chance(1);
static int below(long long end) { return (int)(chance() % end); }

template <typename T>
static void scramble(std::vector<T>& items) {
  for (int n = 1 + below(4); n > 0; --n) items[below(items.size())] = (T)(below(2) ? chance() : below(300) - 20);
}

int main() {
  int refused = 0;
  for (int round = 0; round < 10000; ++round) {
    rans::Job job = {};
    job.planes = 1 + below(2), job.tokens = 1 + below(8), job.channels = 1 + below(100);
    job.segment = 1 + below(13), job.width = 1 + below(job.channels);
    job.tables = 1 + below(3), job.alphabet = 2 + below(40);
    const Index rows = job.planes * job.tokens, streams = rans::streams(job);

    std::vector<unsigned short> cdf;
    std::vector<int> channel_tables(job.planes * job.channels), shifts(rows), results(streams), centres(job.planes);
    for (Index table = 0; table < job.tables; ++table) {
      std::vector<int> edges = {0};
      while ((Index)edges.size() < job.alphabet) edges.push_back(below(65536 - job.alphabet));
      std::sort(edges.begin(), edges.end());
      for (Index symbol = 0; symbol < job.alphabet; ++symbol) cdf.push_back(edges[symbol] + symbol);
      cdf.push_back(0);
    }
    cdf.shrink_to_fit();
    std::vector<short> symbols(rows * job.channels);
    for (auto& table : channel_tables) table = below(job.tables);
    for (auto& symbol : symbols) symbol = below(job.alphabet);
    std::vector<unsigned short> guide(job.tables * rans::kBuckets + 1);
    std::vector<float> scales(rows, 1), values(symbols.size());
    std::vector<Index> offsets(streams + 1);
    job.cdf = cdf.data(), job.guide = guide.data(), job.channel_tables = channel_tables.data();
    job.token_shifts = shifts.data(), job.offsets = offsets.data(), job.results = results.data();
    job.symbols = symbols.data(), job.centres = centres.data(), job.scales = scales.data(), job.values = values.data();

    rans_encode(&job, 1);
    for (Index stream = 0; stream < streams; ++stream) offsets[stream + 1] = offsets[stream] + results[stream];
    std::vector<unsigned char> data(offsets.back() + rans::kPadding);
    job.data = data.data();
    rans_encode(&job, 1);

    const int damage = round % 8 ? below(64) : 0;
    if (damage & 1) scramble(data);
    if (damage & 2) data = std::vector<unsigned char>(data.begin(), data.end() - below(offsets.back() + 1));
    if (damage & 4) scramble(offsets);
    if (damage & 8) scramble(cdf);
    if (damage & 16) scramble(channel_tables);
    if (damage & 32) scramble(shifts);
    job.data = data.data(), job.size = data.size();
    rans_guide(&job, 1);
    if (below(2)) {
      rans_decode(&job, 1);
    } else {
      for (Index stream = 0; stream < streams; ++stream) rans::decode_streams<rans::OneLane, 1>(job, stream);
    }
    const bool accepted = std::count(results.begin(), results.end(), 0) == streams;
    if (!damage && !(accepted && std::equal(symbols.begin(), symbols.end(), values.begin()))) return 1;
    refused += !accepted;
  }
  std::printf("%d\n", refused);
}
