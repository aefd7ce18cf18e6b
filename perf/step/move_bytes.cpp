// The CPU's memory limit: reads each gradient, and reads and writes the other arrays, with no
// arithmetic to speak of. `zero` is unknown to the compiler, which must therefore keep the stores.
#include <cstdint>

template <int kWritten>
static void move_piece(const int64_t* piece, uint32_t zero) {
  const auto* grad = reinterpret_cast<const uint32_t*>(piece[1]);
  uint32_t* written[kWritten];
  for (int k = 0; k < kWritten; ++k) written[k] = reinterpret_cast<uint32_t*>(piece[2 + k]);
  const int64_t words = piece[0];
#pragma omp simd
  for (int64_t i = 0; i < words; ++i)
    for (int k = 0; k < kWritten; ++k) written[k][i] ^= grad[i] & zero;
}

// Each piece is (words, gradient, then `written` addresses).
extern "C" void move_bytes(const int64_t* pieces, int64_t count, int written, uint32_t zero,
                           int threads) {
  void (*const loops[])(const int64_t*, uint32_t) = {move_piece<1>, move_piece<2>, move_piece<3>,
                                                     move_piece<4>};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t p = 0; p < count; ++p) loops[written - 1](pieces + p * (2 + written), zero);
}
