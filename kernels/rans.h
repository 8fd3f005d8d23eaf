// rANS over many independent streams: the logic that the host (rans.cpp) and the GPU (rans.cu) both compile.
// It includes nothing, as NVRTC has no standard library. docs/methods/cachegen.md describes the bytes.
#ifdef __CUDACC__
#define RANS_FUNCTION __device__ __forceinline__
#else
#define RANS_FUNCTION inline __attribute__((always_inline))
#endif

namespace rans {

typedef long long Index;

constexpr int kPrecision = 16;          // probabilities are multiples of 2^-16
constexpr unsigned kLowest = 1u << 24;  // the state stays in [2^24, 2^32), so a symbol moves at most two bytes
constexpr int kBuckets = 256;           // guide entries for each table

// Symbols form [planes, tokens, channels]. Each plane is cut into segments of tokens, and each segment is dealt to
// `width` streams: stream w takes channels w, w + width, ... of one token after another.
// methods/cachegen/launch.py mirrors this struct.
struct Job {
  Index planes, tokens, channels, segment, width;
  Index tables, alphabet;
  Index size;  // of `data`, at least 2

  const int* cdf;             // [tables, alphabet + 1], from 0 to 2^16
  unsigned short* guide;      // [tables, kBuckets]: the symbol that holds each bucket's first slot
  const int* channel_tables;  // [planes, channels]
  const int* token_shifts;    // [planes, tokens], added to the channel's table

  unsigned char* data;   // null while the encoder only measures
  const Index* offsets;  // [streams + 1]
  int* results;          // [streams]: the encoder's length, or -1; the decoder's 0, or -1

  const short* symbols;  // the encoder's input
  const int* centres;    // [planes]
  const float* scales;   // [planes, tokens]
  float* values;         // the decoder's output: (symbol - centre) * scale
};

RANS_FUNCTION Index least(Index a, Index b) { return a < b ? a : b; }
RANS_FUNCTION Index within(Index value, Index last) { return value < 0 ? 0 : least(value, last); }

RANS_FUNCTION Index segments(const Job& job) { return (job.tokens + job.segment - 1) / job.segment; }
RANS_FUNCTION Index streams(const Job& job) { return job.planes * segments(job) * job.width; }

struct Place {
  Index plane, first_row, end_row, lane;  // rows count tokens across planes

  RANS_FUNCTION Place(const Job& job, Index stream) {
    const Index strip = stream / job.width, first_token = strip % segments(job) * job.segment;
    plane = strip / segments(job);
    first_row = plane * job.tokens + first_token;
    end_row = plane * job.tokens + least(first_token + job.segment, job.tokens);
    lane = stream % job.width;
  }
};

RANS_FUNCTION void build_guide(const Job& job, Index table) {
  const int* cdf = job.cdf + table * (job.alphabet + 1);
  int symbol = 0;
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    while (cdf[symbol + 1] <= bucket << 8 && symbol + 1 < job.alphabet) ++symbol;
    job.guide[table * kBuckets + bucket] = (unsigned short)symbol;
  }
}

// rANS is last in, first out: this walks the symbols backwards and writes from the stream's end.
// It runs twice, first to measure, so that every stream is written in place with no scratch memory.
RANS_FUNCTION void encode_stream(const Job& job, Index stream) {
  const Place place(job, stream);
  const int* channel_tables = job.channel_tables + place.plane * job.channels;
  const Index last_channel = place.lane + (job.channels - 1 - place.lane) / job.width * job.width;
  unsigned char* end = job.data ? job.data + job.offsets[stream + 1] : nullptr;
  unsigned state = kLowest;
  int length = 0;
  job.results[stream] = -1;
  for (Index row = place.end_row - 1; row >= place.first_row; --row) {
    for (Index channel = last_channel; channel >= 0; channel -= job.width) {
      const int symbol = job.symbols[row * job.channels + channel];
      if (symbol < 0 || symbol >= job.alphabet) return;
      const Index table = within((Index)channel_tables[channel] + job.token_shifts[row], job.tables - 1);
      const int* edges = job.cdf + table * (job.alphabet + 1) + symbol;
      if (edges[1] <= edges[0]) return;
      const unsigned frequency = edges[1] - edges[0];
      for (; state >> kPrecision >= frequency; state >>= 8) {
        ++length;
        if (end) end[-length] = (unsigned char)state;
      }
      state = (state / frequency << kPrecision) + state % frequency + edges[0];
    }
  }
  for (int byte = 0; byte < 4; ++byte, state >>= 8) {
    ++length;
    if (end) end[-length] = (unsigned char)state;
  }
  job.results[stream] = length;
}

// Whatever the bytes and offsets say, this reads inside `data`.
RANS_FUNCTION unsigned two_bytes(const unsigned char* data, Index at, Index size) {
  const unsigned char* pair = data + least(at, size - 2);
  return pair[0] << 8 | pair[1];
}

// Decodes `count` <= kLanes neighbouring streams of one segment in lockstep. A GPU thread takes one; the host takes
// many, whose independent chains of loads keep a core busy.
template <int kLanes>
RANS_FUNCTION void decode_streams(const Job job, Index first, int count) {
  const Place place(job, first);
  const int* channel_tables = job.channel_tables + place.plane * job.channels;
  const float centre = (float)job.centres[place.plane];
  unsigned states[kLanes];
  Index cursors[kLanes];
  for (int lane = 0; lane < count; ++lane) {
    const Index at = within(job.offsets[first + lane], job.size);
    states[lane] = two_bytes(job.data, at, job.size) << 16 | two_bytes(job.data, at + 2, job.size);
    cursors[lane] = at + 4;
  }
  for (Index row = place.first_row; row < place.end_row; ++row) {
    const Index shift = job.token_shifts[row];
    const float scale = job.scales[row];
    for (Index channel = place.lane; channel < job.channels; channel += job.width) {
      const int active = (int)least(count, job.channels - channel);
      float* values = job.values + row * job.channels + channel;
      for (int lane = 0; lane < active; ++lane) {
        const Index table = within(channel_tables[channel + lane] + shift, job.tables - 1);
        const int* cdf = job.cdf + table * (job.alphabet + 1);
        const int slot = states[lane] & 0xffff;
        int symbol = job.guide[table * kBuckets + (slot >> 8)];
        while (cdf[symbol + 1] <= slot && symbol + 1 < job.alphabet) ++symbol;
        const unsigned start = cdf[symbol], frequency = cdf[symbol + 1] - start;
        const unsigned state = frequency * (states[lane] >> kPrecision) + slot - start;
        const int wanted = (state < kLowest) + (state < kLowest >> 8);
        states[lane] = state << 8 * wanted | two_bytes(job.data, cursors[lane], job.size) >> (16 - 8 * wanted);
        cursors[lane] += wanted;
        values[lane] = ((float)symbol - centre) * scale;
      }
    }
  }
  // A sound stream ends where the encoder began.
  for (int lane = 0; lane < count; ++lane) {
    job.results[first + lane] = states[lane] == kLowest && cursors[lane] == job.offsets[first + lane + 1] ? 0 : -1;
  }
}

}  // namespace rans
