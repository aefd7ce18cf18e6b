// The inner loops. The build compiles this file once per instruction set, named by GPUOPT_ISA.
#include <type_traits>

#include "codes.h"

#include "../formulas.h"
#include "factors.h"
#include "isa.h"
#include "recoding.h"

namespace gpuopt::cpu {
namespace {

using lanes::Doubles;

constexpr int kDoublesPerBlock = 4 * kPairsPerBlock;

template <class V, class T>
GPUOPT_INLINE Coefficients<V> broadcast(const Coefficients<T>& c) {
  // Subtracting zero keeps the sign of a zero, which adding would not.
  Coefficients<V> vectors{c.grad_factor - V{}, c.l2 - V{}, c.shrink - V{}, c.rate - V{}, {}};
  GPUOPT_UNROLL
  for (int k = 0; k < kOwnCoefficients; ++k) vectors.own[k] = c.own[k] - V{};
  return vectors;
}

GPUOPT_INLINE Dtype plain_state_of(Variant v) {
  return v.state == Dtype::kFloat32 ? Dtype::kFloat32 : Dtype::kBfloat16;
}

// By the bytes that have been read of the weight, the gradient and each slot. On Zen 5 the distance
// is best at 4 kB for two arrays, and at 2 kB for more.
template <class F>
GPUOPT_INLINE void prefetch_ahead(const Span& span, i64 weight, i64 grad, i64 slots) {
  constexpr int kDistance = F::kSlots ? kPrefetchBytes / 2 : kPrefetchBytes;
  __builtin_prefetch(span.weight + weight + kDistance);
  __builtin_prefetch(span.grad + grad + kDistance);
  for (int k = 0; k < F::kSlots; ++k) __builtin_prefetch(span.slots[k] + slots + kDistance);
}

// A pair of vectors of all that a formula reads, decoded.
template <class F>
struct Inputs {
  Pair<Floats> g, w;
  Floats even[kMaxSlots] = {}, odd[kMaxSlots] = {};

  GPUOPT_INLINE Inputs(const Span& span, Variant v, i64 block, i64 first) {
    const bool in_codes = F::accepts(Dtype::kUint8) && v.state == Dtype::kUint8;
    const Dtype plain = plain_state_of(v);
    g = load_pair(span.grad + first * (v.grad == Dtype::kFloat32 ? 4 : 2), v.grad);
    GPUOPT_UNROLL
    for (int k = 0; k < F::kSlots; ++k) {
      const Pair<Floats> s =
          in_codes ? load_codes(span.slots[k] + first, span.scales[k][block], F::coding(k))
                   : load_pair(span.slots[k] + first * bytes_of(plain), plain);
      even[k] = s.even, odd[k] = s.odd;
    }
    if constexpr (kIsFactored<F>) {
      const Pair<Floats> factors = load_pair(span.factors + 4 * first, Dtype::kFloat32);
      even[kFactorSlot] = factors.even, odd[kFactorSlot] = factors.odd;
      prefetch_ahead<F>(span, first * bytes_of(v.weight), first * bytes_of(v.grad),
                        first * bytes_of(v.state));
    }
    char* weight = span.weight + first * (v.weight == Dtype::kFloat32 ? 4 : 2);
    w = v.master ? load_master(weight, span.master + first * master_bytes(v), v.weight)
                 : load_pair(weight, v.weight);
  }
};

// Updates whole blocks in any format. Loops over slots and pairs are unrolled, so that each sees
// constants.
template <class F>
GPUOPT_INLINE void update_blocks(const Span span, const Variant v, const Prepared& prepared,
                                 const Mode mode) {
  const Named<F, Floats> c(broadcast<Floats>(prepared.float32));
  const bool in_codes = F::accepts(Dtype::kUint8) && v.state == Dtype::kUint8;
  const Dtype plain_state = plain_state_of(v);
  const int weight_bytes = v.weight == Dtype::kFloat32 ? 4 : 2, state_bytes = bytes_of(plain_state);
  Words counter = (2 * lanes::indices() + span.first_index) * kIndexStride + prepared.key;
  CodeTile codes[kMaxScaledSlots];
  Tile<Words> drawn;
  for (i64 block = 0; block < span.blocks; ++block) {
    const int in_tile = int(u64(block) % kTileBlocks);
    GPUOPT_UNROLL
    for (int p = 0; p < kPairsPerBlock; ++p, counter += kPairElements * kIndexStride) {
      const i64 first = block * kScaleBlock + p * kPairElements;
      char *weight = (mode.emits_change ? span.output : span.weight) + first * weight_bytes,
           *master = span.master + first * master_bytes(v);
      auto [g, w, even, odd] = Inputs<F>(span, v, block, first);
      Pair<Words> counters{counter, counter + kIndexStride};
      if (rounds_weight(v)) counters.even += salt_of(w.even), counters.odd += salt_of(w.odd);
      w = {apply<F>(w.even, g.even, even, c, mode), apply<F>(w.odd, g.odd, odd, c, mode)};
      const Pair<Words> draws{draw(counters.even, lanes::bits(g.even)),
                              draw(counters.odd, lanes::bits(g.odd))};
      GPUOPT_UNROLL
      for (int k = 0; k < F::kSlots; ++k) {
        if (in_codes) {
          codes[k].set(in_tile, p, {even[k], odd[k]});
        } else {
          store_pair(span.slots[k] + first * state_bytes, plain_state, {even[k], odd[k]}, draws,
                     1 + k);
        }
      }
      if (in_codes) drawn[in_tile][p] = draws;
      if (v.master) {
        store_master(weight, master, v.weight, w);
      } else {
        store_pair(weight, v.weight, w, draws, 0);
      }
      if (mode.emits_change && weight_bytes == 2)
        subtract_halves(weight, span.weight + first * 2, v.weight);
    }
    if (!in_codes || (in_tile + 1 < kTileBlocks && block + 1 < span.blocks)) continue;
    const i64 tile = block - in_tile;
    GPUOPT_UNROLL
    for (int k = F::kSlots - 1; k >= 0; --k) {
      const bool overflows =
          codes[k].store(span.slots[k] + tile * kScaleBlock, span.scales[k] + tile, in_tile + 1,
                         drawn, 1 + k, F::coding(k));
      if (kHasMoments<F> && k == 1 && __builtin_expect(overflows, 0))
        codes[0].drop_means_of_infinite(codes[1], in_tile + 1);
    }
  }
}

template <class F>
void update_any_format(const Span& span, Variant v, const Prepared& prepared) {
  update_blocks<F>(span, v, prepared, Mode::with_emits(prepared.flags));
}

template <class F, Dtype kWeight, Dtype kState, bool kMaster = false>
void update_fixed_format(const Span& span, Variant, const Prepared& prepared) {
  constexpr Variant v{0, F::kSlots, kWeight, kWeight, kState, kMaster, Traversal::kDense};
  if (prepared.flags & Prepared::kUnusual) {
    update_blocks<F>(span, v, prepared, Mode::with_emits(prepared.flags));
  } else {
    update_blocks<F>(span, v, prepared, Mode{});
  }
}

// Visits the two halves of a run of blocks by turns. One core draws more from memory with more
// runs of addresses in flight: 10% more for SGD and 2% for Adam on Zen 3, where software prefetch
// only lost on long runs.
GPUOPT_INLINE i64 from_both_halves(i64 turn, i64 blocks) {
  return (turn >> 1) + (turn & 1) * ((blocks + 1) >> 1);
}

template <class F, class V>
GPUOPT_INLINE void load_unencoded(const Span& span, i64 at, V (&state)[kMaxSlots],
                                  bool prefetches) {
  for (int k = 0; k < F::kSlots; ++k) state[k] = lanes::load<V>(span.slots[k] + at);
  if (kIsFactored<F>) state[kFactorSlot] = lanes::load<V>(span.factors + at);
  if (prefetches && at % kCacheLine == 0) prefetch_ahead<F>(span, at, at, at);
}

// All-fp32 or all-fp64: nothing to decode, and the order of lanes does not matter.
template <class F, class V, bool kPrefetches = false>
void update_unencoded(const Span& from, [[maybe_unused]] Variant v, const Prepared& prepared) {
  // A run of a few pages ends before the hardware has got ahead of it. Prefetching gains 15% there.
  if constexpr (!kPrefetches && sizeof(V{}[0]) == 4) {
    const i64 size = from.blocks * kScaleBlock;
    if (kIsFactored<F> || (size >= 2 * kSpanElements && size <= kCachedElements))
      return update_unencoded<F, V, true>(from, v, prepared);
  }
  constexpr bool kWide = sizeof(V{}[0]) == 8;
  const Named<F, V> c(broadcast<V>(prepared.coefficients(V{}[0])));
  const Span span = from;
  const Mode mode = Mode::with_emits(prepared.flags);
  constexpr int kBlockBytes = kScaleBlock * (kWide ? 8 : 4);
  for (i64 turn = 0; turn < span.blocks; ++turn) {
    const i64 first =
        (F::kSlots < 3 && !kPrefetches ? from_both_halves(turn, span.blocks) : turn) * kBlockBytes;
    GPUOPT_UNROLL
    for (i64 at = first; at < first + kBlockBytes; at += sizeof(V)) {
      V s[kMaxSlots] = {};
      load_unencoded<F>(span, at, s, kPrefetches);
      const V w = lanes::load<V>(span.weight + at), g = lanes::load<V>(span.grad + at);
      lanes::store(span.output + at, apply<F>(w, g, s, c, mode));
      for (int k = 0; k < F::kSlots; ++k) lanes::store(span.slots[k] + at, s[k]);
    }
  }
}

template <class F>
UpdateLoop loop_for(Variant v) {
  if (v.weight == Dtype::kFloat64) return update_unencoded<F, Doubles>;
  const auto is = [v](Dtype weight, Dtype state, bool master = false) {
    return v.master == master && v.weight == weight && v.grad == weight && v.state == state;
  };
  if (is(Dtype::kFloat32, Dtype::kFloat32)) return update_unencoded<F, Floats>;
  // Each such loop lengthens the build, so only the rule that most people train with has them.
  if constexpr (std::is_same_v<F, formulas::Adam>) {
    if (is(Dtype::kFloat32, Dtype::kBfloat16))
      return update_fixed_format<F, Dtype::kFloat32, Dtype::kBfloat16>;
    if (is(Dtype::kBfloat16, Dtype::kFloat32, true))
      return update_fixed_format<F, Dtype::kBfloat16, Dtype::kFloat32, true>;
    if (is(Dtype::kBfloat16, Dtype::kBfloat16))
      return update_fixed_format<F, Dtype::kBfloat16, Dtype::kBfloat16>;
    if (is(Dtype::kBfloat16, Dtype::kUint8))
      return update_fixed_format<F, Dtype::kBfloat16, Dtype::kUint8>;
  }
  return update_any_format<F>;
}

UpdateLoop update_loop(Variant v) {
  UpdateLoop loop = nullptr;
  formulas::Formulas::with(v.formula, [&](auto formula) { loop = loop_for<decltype(formula)>(v); });
  return loop;
}

double sum_of_positions(double (&flat)[kScaleBlock]) {
  for (int half = kScaleBlock / 2; half > 0; half /= 2)
    for (int j = 0; j < half; ++j) flat[j] += flat[j + half];
  return flat[0];
}

// One sum per position in a block, so every instruction set adds in the same order. `parts` are the
// vectors of a block: in order, or as pairs of even and odd elements.
template <class F, bool kInPairs, class V, int kParts>
GPUOPT_INLINE void add_positions(const V (&parts)[kParts][kMaxSums], int live, double* sums) {
  constexpr int kLanes = kScaleBlock / kParts;
  for (int k = 0; k < F::kSums; ++k) {
    double flat[kScaleBlock];
    GPUOPT_UNROLL
    for (int part = 0; part < kParts; ++part)
      for (int j = 0; j < kLanes; ++j)
        flat[kInPairs ? part / 2 * 2 * kLanes + 2 * j + part % 2 : part * kLanes + j] =
            parts[part][k][j];
    for (int j = live; j < kScaleBlock; ++j) flat[j] = 0;
    sums[k] += sum_of_positions(flat);
  }
}

template <class F>
void measure_any_format(const Span& from, Variant v, const Prepared& prepared, int live,
                        double* sums) {
  const Named<F, Floats> c(broadcast<Floats>(prepared.float32));
  const Span span = from;
  const Mode mode = Mode::of(prepared.flags);
  Floats parts[2 * kPairsPerBlock][kMaxSums] = {};
  for (i64 block = 0; block < span.blocks; ++block) {
    GPUOPT_UNROLL
    for (int p = 0; p < kPairsPerBlock; ++p) {
      Inputs<F> in(span, v, block, block * kScaleBlock + p * kPairElements);
      add_terms(in.w.even, in.g.even, in.even, c, mode, parts[2 * p]);
      add_terms(in.w.odd, in.g.odd, in.odd, c, mode, parts[2 * p + 1]);
      if constexpr (F::kFirstSlot == kStatistics) {
        const i64 first = block * kScaleBlock + p * kPairElements;
        const Words counter =
            (2 * lanes::indices() + u32(span.first_index + first)) * kIndexStride + prepared.key;
        const Pair<Words> draws{draw(counter, lanes::bits(in.g.even)),
                                draw(counter + kIndexStride, lanes::bits(in.g.odd))};
        const Dtype dtype = plain_state_of(v);
        GPUOPT_UNROLL
        for (int k = 0; k < F::kSlots; ++k)
          if (F::stores(k, mode))
            store_pair(span.slots[k] + first * bytes_of(dtype), dtype, {in.even[k], in.odd[k]},
                       draws, 1 + kStatistics + k);
      }
    }
  }
  add_positions<F, true>(parts, live, sums);
}

template <class F, class V>
void measure_unencoded(const Span& from, Variant, const Prepared& prepared, int live,
                       double* sums) {
  constexpr int kParts = kScaleBlock * sizeof(V{}[0]) / sizeof(V);
  const Named<F, V> c(broadcast<V>(prepared.coefficients(V{}[0])));
  const Span span = from;
  const Mode mode = Mode::of(prepared.flags);
  V parts[kParts][kMaxSums] = {};
  for (i64 block = 0; block < span.blocks; ++block) {
    GPUOPT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const i64 at = (block * kParts + part) * sizeof(V);
      V s[kMaxSlots] = {};
      load_unencoded<F>(span, at, s, true);
      add_terms(lanes::load<V>(span.weight + at), lanes::load<V>(span.grad + at), s, c, mode,
                parts[part]);
      for (int k = 0; k < F::kSlots; ++k)
        if (F::stores(k, mode)) lanes::store(span.slots[k] + at, s[k]);
    }
  }
  add_positions<F, false>(parts, live, sums);
}

MeasureLoop measure_loop(Variant v) {
  MeasureLoop loop = nullptr;
  const Dtype fp32 = Dtype::kFloat32;
  formulas::Formulas::with(v.formula, [&](auto formula) {
    using F = typename formulas::MeasureOf<decltype(formula)>::Type;
    if constexpr (kMeasures<F>)
      loop = v.weight == Dtype::kFloat64                             ? measure_unencoded<F, Doubles>
             : v.weight == fp32 && v.grad == fp32 && v.state == fp32 ? measure_unencoded<F, Floats>
                                                                     : measure_any_format<F>;
  });
  return loop;
}

// As above, with one sum per position in a block.
template <Dtype kDtype>
double sum_of_squares_as(const char* values, i64 blocks) {
  Doubles sums[kDoublesPerBlock] = {};
  for (i64 block = 0; block < blocks; ++block) {
    const char* source = values + block * kScaleBlock * bytes_of(kDtype);
    for (int at = 0; at < kScaleBlock * bytes_of(kDtype); at += kCacheLine)
      __builtin_prefetch(source + kPrefetchBytes + at);
    Floats decoded[2][kPairsPerBlock];
    if (bytes_of(kDtype) == 2) {
      GPUOPT_UNROLL
      for (int p = 0; p < kPairsPerBlock; ++p) {
        const Pair<Floats> x = load_pair(source + p * sizeof(Words), kDtype);
        decoded[0][p] = x.even, decoded[1][p] = x.odd;
      }
      source = reinterpret_cast<const char*>(decoded);
    }
    GPUOPT_UNROLL
    for (int j = 0; j < kDoublesPerBlock; ++j) {
      const Doubles wide = kDtype == Dtype::kFloat64
                               ? lanes::load<Doubles>(source + j * sizeof(Doubles))
                               : lanes::widen(lanes::load<lanes::HalfFloats>(
                                     source + j * sizeof(lanes::HalfFloats)));
      sums[j] = lanes::fma(wide, wide, sums[j]);
    }
  }
  double flat[kScaleBlock];
  __builtin_memcpy(flat, sums, sizeof flat);
  return sum_of_positions(flat);
}

double sum_of_squares(const char* values, Dtype dtype, i64 blocks) {
  switch (dtype) {
    case Dtype::kFloat64: return sum_of_squares_as<Dtype::kFloat64>(values, blocks);
    case Dtype::kFloat32: return sum_of_squares_as<Dtype::kFloat32>(values, blocks);
    case Dtype::kBfloat16: return sum_of_squares_as<Dtype::kBfloat16>(values, blocks);
    default: return sum_of_squares_as<Dtype::kFloat16>(values, blocks);
  }
}

void accumulate(char* sums, const char* values, Dtype dtype, i64 blocks) {
  if (dtype == Dtype::kFloat64) {
    for (i64 at = 0; at < blocks * kScaleBlock * 8; at += sizeof(Doubles))
      lanes::store(sums + at, lanes::load<Doubles>(sums + at) + lanes::load<Doubles>(values + at));
    return;
  }
  for (i64 first = 0; first < blocks * kScaleBlock; first += kPairElements) {
    const Pair<Floats> sum = load_in_order(sums + 4 * first);
    const Pair<Floats> x = zip(load_pair(values + first * bytes_of(dtype), dtype));
    store_in_order(sums + 4 * first, {sum.even + x.even, sum.odd + x.odd});
  }
}

}  // namespace

const Isa GPUOPT_ISA = {GPUOPT_ISA_NAME, update_loop,    measure_loop,  sum_of_squares, accumulate,
                        factor_runs,     expand_factors, encode_blocks, decode_blocks};

}  // namespace gpuopt::cpu
