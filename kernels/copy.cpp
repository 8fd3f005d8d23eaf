// Copies past the processor's caches, with AVX. An ordinary store first reads the line that it is about to overwrite.
#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX__)
#include <immintrin.h>
#endif

constexpr int64_t kLine = 64, kAheadBytes = 4096;

#if defined(__AVX__)
inline void copy_line(char* target, const char* source) {
    for (int64_t at = 0; at < kLine; at += sizeof(__m256i)) {
        _mm256_stream_si256((__m256i*)(target + at), _mm256_loadu_si256((const __m256i*)(source + at)));
    }
}

inline void finish_stores() { _mm_sfence(); }
#else
inline void copy_line(char* target, const char* source) { std::memcpy(target, source, kLine); }
inline void finish_stores() {}
#endif

extern "C" void stream_copy(char* target, const char* source, int64_t bytes, int64_t threads) {
    const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(target) % kLine, bytes);
    const int64_t stop = head + (bytes - head) / kLine * kLine;
    std::memcpy(target, source, head);
    std::memcpy(target + stop, source + stop, bytes - stop);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static) nowait
        for (int64_t line = head; line < stop; line += kLine) {
            __builtin_prefetch(source + line + kAheadBytes);
            copy_line(target + line, source + line);
        }
        finish_stores();
    }
}
