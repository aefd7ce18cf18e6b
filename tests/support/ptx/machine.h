// What a translated kernel runs on. Its source defines kRegisters first, and `resume` afterwards.
#include <fenv.h>
#include <stdio.h>
#include <string.h>

// Named as in PTX.
typedef unsigned char u8, b8;
typedef unsigned short u16, b16;
typedef unsigned u32, b32;
typedef unsigned long long u64, b64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

union Reg {
  ::u64 u64, b64;
  ::u32 u32, b32;
  ::u16 u16, b16, u16x2[2];
  ::u8 u8, b8, pred : 1;
  ::s64 s64;
  ::s32 s32;
  ::s16 s16, s16x2[2];
  ::s8 s8;
  ::f64 f64;
  ::f32 f32, f32x2[2];
  ::f16 f16;
};

// As in kernel.py.
struct Launch {
  const u64* params;
  int (*reaches)(u64 address);  // Whether the kernel's device can. Null if it reaches all memory.
  u8* accessed;                 // Set for each line of the PTX that has accessed global memory.
  u32 first_block, blocks, shared_bytes, reversed;
  u32 threads, live_threads;  // In whole warps, and as the launch asked.
  u32 line;                   // Of a trap.
  char message[200];
};

enum State { kReady, kAtWarpOperation, kAtBarrier, kExited };

struct Thread {
  Reg r[kRegisters];
  State state;
  u32 point, line;  // Where it waits, in the switch and in the PTX.
  u32 mask, value;  // What it brings to a warp operation,
  u32 of_lane[32];  // and what the others brought.
};

// The kernel is one switch over `t.point`, so that a thread can leave it and come back.
static void resume(Thread& t, Reg* r);
#define WAIT(reason, at) WAIT_AT(reason, at, __COUNTER__ + 1)
#define WAIT_AT(reason, at, n)                \
  t.state = reason, t.line = at, t.point = n; \
  return;                                     \
  case n:

static thread_local Launch* now;
static thread_local u32 block, tid;
static thread_local char* shared_memory;

[[noreturn]] static void trap(u32 line, const char* what, u64 detail = 0) {
  char text[120];
  snprintf(text, sizeof text, what, detail);
  snprintf(now->message, sizeof now->message, "block %u, thread %u: %s", block, tid, text);
  now->line = line;
  throw 0;
}

// NaN in every float format, and no valid address. As a predicate, it flips with the order.
static u64 poison() { return 0xFFF5FFF5FFF5FFF5 - now->reversed; }

static void fill_with_poison(void* memory, u64 words) {
  u64* word = (u64*)memory;
  word[0] = poison();
  for (u64 n = 1; n < words; n *= 2) memcpy(word + n, word, 8 * (2 * n < words ? n : words - n));
}

static char* param(u64 address, u32 bytes, u32 line) {
  if (address < 4096 || address >> 48) trap(line, "invalid address %#llx", address);
  if (address & (bytes - 1)) trap(line, "misaligned address %#llx", address);
  return (char*)address;
}

static char* global(u64 address, u32 bytes, u32 line) {
  if (now->reaches && !now->reaches(address))
    trap(line, "%#llx is freed, pageable or on another device", address);
  now->accessed[line] = 1;
  return param(address, bytes, line);
}

static char* shared(u32 address, u32 bytes, u32 line) {
  if (u64(address) + bytes > now->shared_bytes) trap(line, "no shared memory at %llu", address);
  if (address & (bytes - 1)) trap(line, "misaligned shared address %llu", address);
  return shared_memory + address;
}

// Below double precision a GPU has one NaN, and it is not the host's.
static f16 result(f16 x) { return x == x ? x : Reg{0x7FFF}.f16; }
static f32 result(f32 x) { return x == x ? x : Reg{0x7FFFFFFF}.f32; }
static f64 result(f64 x) { return x; }
static f32 flush(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// These drop a NaN, and put -0 below +0.
template <class T>
static T min(T a, T b) {
  return a != a || b < a || (a == b && __builtin_signbit(f64(b))) ? b : a;
}
template <class T>
static T max(T a, T b) {
  return a != a || b > a || (a == b && __builtin_signbit(f64(a))) ? b : a;
}

static f64 ulp(f64 x) { return __builtin_ldexp(1, max(__builtin_ilogb(x), -126) - 23); }

// By a hash of `exact`: the nearest float, or the farthest above or below it within `bound`.
static f32 approximate(f64 exact, f64 bound) {
  const f32 nearest = f32(exact);
  if (nearest == 0 || nearest - nearest != 0) return result(nearest);
  const u64 hash = Reg{.f64 = exact}.u64 * 0x9E3779B97F4A7C15;
  const f32 off = f32(exact + bound * (int((hash ^ hash >> 32) % 3) - 1));
  return __builtin_fabs(off - exact) <= bound ? off : __builtin_nextafterf(off, nearest);
}
static f32 off_by_ulps(f64 exact, f64 ulps) { return approximate(exact, ulps * ulp(exact)); }
static f32 off_by_share(f64 exact, f64 share) { return approximate(exact, share * exact); }

template <class To, class From>
static To saturate(From x) {
  constexpr int kBits = 8 * sizeof(To), kSigned = To(-1) < 0;
  constexpr To kLowest = kSigned ? To(1ull << (kBits - 1)) : 0;
  if (x != x) return kBits == 64 || sizeof(From) == 8 ? To(1ull << (kBits - 1)) : 0;
  return x <= kLowest ? kLowest : x >= __builtin_ldexp(1, kBits - kSigned) ? To(~kLowest) : To(x);
}

template <class T>
static T divide(T a, T b, u32 line) {
  if (b == 0) trap(line, "integer division by zero");
  return T(-1) < 0 && b == T(-1) ? -a : a / b;
}

template <class T>
static T shl(T a, u32 n) {
  return n < 8 * sizeof(T) ? a << n : 0;
}
template <class T>
static T shr(T a, u32 n) {
  return n < 8 * sizeof(T) ? a >> n : a < 0 ? -1 : 0;
}

template <class T>
static T bfe(T a, u8 position, u8 length) {
  const u32 spare = 8 * sizeof(T) - min<u32>(length, 8 * sizeof(T));
  return shr(shl(shr(a, position), spare), spare);
}

// The high word of `high:low` shifted left, or its low word shifted right.
static u32 shf_l(u32 low, u32 high, u32 n) { return (u64(high) << 32 | low) << (n & 31) >> 32; }
static u32 shf_r(u32 low, u32 high, u32 n) { return (u64(high) << 32 | low) >> (n & 31); }

static u32 prmt(u32 a, u32 b, u32 selectors) {
  u32 d = 0;
  for (int k = 0; k < 4; ++k, selectors >>= 4) {
    const s8 byte = (u64(b) << 32 | a) >> 8 * (selectors & 7);
    d |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * k;
  }
  return d;
}

enum Shuffle { up, down, bfly, idx };

// The lane to read, or -1 if it is out of range.
static int source_lane(Shuffle mode, int b, int c) {
  const int lane = tid % 32, segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
  b &= 31;
  const int j[] = {lane - b, lane + b, lane ^ b, (lane & segment) | (b & ~segment)};
  return (mode == up ? j[mode] >= limit : j[mode] <= limit) ? j[mode] : -1;
}

template <class T, class Combine>
static T reduce(const Thread& t, Combine combine) {
  T total = t.value;
  for (u32 lane = 0; lane < 32; ++lane)
    if (lane != tid % 32 && t.mask >> lane & 1) total = combine(total, T(t.of_lane[lane]));
  return total;
}

static u32 ballot(const Thread& t) {
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (t.of_lane[lane] & 1) << lane;
  return votes & t.mask;
}

// Completes the warp operation at which `lane` waits, if all that it names have arrived.
static bool exchange(Thread* warp, int lane) {
  const u32 point = warp[lane].point, named = warp[lane].mask;
  if (!(named >> lane & 1)) trap(warp[lane].line, "not in its own mask %#llx", named);
  u32 values[32], present = 0;
  for (int k = 0; k < 32; ++k) {
    const Thread& t = warp[k];
    const bool member = named >> k & 1 && t.state != kExited;
    const bool here = t.state == kAtWarpOperation && t.point == point && t.mask == named;
    if (member && !here) return false;
    values[k] = member ? t.value : u32(poison());
    present |= u32(member) << k;
  }
  for (int k = 0; k < 32; ++k)
    if (present >> k & 1) {
      memcpy(warp[k].of_lane, values, sizeof values);
      warp[k].mask = present, warp[k].state = kReady;
    }
  return true;
}

static u32 in_order(u32 k, u32 count) { return now->reversed ? count - 1 - k : k; }

// Each thread, and then each warp, gets as far ahead of the next as the code allows.
static void run_warp(Thread* threads, u32 first) {
  Thread* warp = threads + first;
  for (bool moved = true; moved;) {
    moved = false;
    for (u32 k = 0; k < 32; ++k) {
      Thread& t = threads[tid = first + in_order(k, 32)];
      if (t.state == kReady) resume(t, t.r);
    }
    for (tid = first; tid < first + 32; ++tid)
      if (threads[tid].state == kAtWarpOperation) moved |= exchange(warp, tid % 32);
  }
  for (tid = first; tid < first + 32; ++tid)
    if (threads[tid].state == kAtWarpOperation)
      trap(threads[tid].line, "part of mask %#llx never arrives", threads[tid].mask);
}

// At a barrier every thread must wait, and at the same one.
static void run_block(Thread* threads) {
  const u32 count = now->threads;
  fill_with_poison(shared_memory, now->shared_bytes / 8 + 1);
  for (u32 k = 0; k < count; ++k) {
    fill_with_poison(threads[k].r, kRegisters);
    threads[k].state = k < now->live_threads ? kReady : kExited, threads[k].point = 0;
  }
  for (;;) {
    for (u32 k = 0; k < count / 32; ++k) run_warp(threads, 32 * in_order(k, count / 32));
    const Thread* waiting = nullptr;
    for (u32 k = 0; k < count; ++k)
      if (threads[k].state == kAtBarrier) waiting = threads + k;
    if (!waiting) return;
    for (tid = 0; tid < now->live_threads; ++tid)
      if (threads[tid].state != kAtBarrier || threads[tid].point != waiting->point)
        trap(waiting->line, "never reaches the barrier");
    for (u32 k = 0; k < now->live_threads; ++k) threads[k].state = kReady;
  }
}

extern "C" void launch(Launch* request) {
  now = request;
  Thread* threads = new Thread[now->threads];
  shared_memory = new char[now->shared_bytes + 8];
  fenv_t callers;  // It may flush denormals.
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  try {
    const u32 count = now->blocks - now->first_block;
    for (u32 k = 0; k < count; ++k) {
      block = now->first_block + in_order(k, count);
      run_block(threads);
    }
  } catch (int) {
  }
  fesetenv(&callers);
  delete[] shared_memory;
  delete[] threads;
}
