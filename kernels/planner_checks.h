// Whether kernels can take a tensor's arrays as they lie. Only planner.cpp includes this.
#pragma once

#include <algorithm>

#include "cpu/lanes.h"

#include "factors.h"
#include "planner.h"
#include "traits.h"

namespace gpuopt {
namespace {

i64 element_count(const View& v) {
  i64 count = 1;
  for (int d = 0; d < v.ndim; ++d) count *= v.shape[d];
  return count;
}

const Traits& traits_of(const Tensor& t) { return all_traits()[t.formula]; }

Dtype real_part(Dtype dtype) {
  if (dtype == Dtype::kComplex64) return Dtype::kFloat32;
  return dtype == Dtype::kComplex128 ? Dtype::kFloat64 : dtype;
}

bool is_float(Dtype dtype) { return dtype <= Dtype::kFloat16; }

bool is_multiple(i64 address, i64 power_of_two) { return (address & (power_of_two - 1)) == 0; }

bool is_contiguous(const View& v) {
  i64 expected = bytes_of(v.dtype);
  for (int d = v.ndim - 1; d >= 0; --d) {
    if (v.shape[d] != 1 && v.strides[d] * v.stride_bytes != expected) return false;
    expected *= v.shape[d];
  }
  return true;
}

// Whether the elements fill one run of memory, in any order of the dimensions.
bool is_dense(const View& v, i64 count) {
  for (i64 covered = 1; covered < count;) {
    const i64 stride = covered * bytes_of(v.dtype);
    int d = 0;
    while (d < v.ndim && (v.shape[d] == 1 || v.strides[d] * v.stride_bytes != stride)) ++d;
    if (d == v.ndim) return false;
    covered *= v.shape[d];
  }
  return true;
}

// Whether `v`, at `bytes` an element, pairs with the weight in memory order.
bool pairs_with(const View& v, int ndim, i64 bytes, const View& weight, i64 count) {
  if (ndim != weight.ndim) return false;
  const i64 unit = v.stride_bytes * bytes_of(weight.dtype);
  const i64 weight_unit = weight.stride_bytes * bytes;
  for (int d = 0; d < ndim; ++d) {
    if (v.shape[d] != weight.shape[d]) return false;
    if (count && v.shape[d] != 1 && v.strides[d] * unit != weight.strides[d] * weight_unit)
      return false;
  }
  return true;
}

bool pairs_with(const View& v, const View& weight, i64 count) {
  return pairs_with(v, v.ndim, bytes_of(v.dtype), weight, count);
}

// Low bits are uint8 with a last dimension of 2, since collectives have no 16-bit integers.
bool holds_low_bits(const View& v, const View& weight, i64 count) {
  const int last = v.ndim - 1;
  return v.dtype == Dtype::kUint8 && last >= 0 && v.shape[last] == 2 &&
         (count == 0 || v.strides[last] * v.stride_bytes == 1) && is_multiple(v.address, 2) &&
         pairs_with(v, last, 2, weight, count);
}

// Whether `v` has a scale for each block of the weight's memory, in that order. Saved scales tell
// by their shape along which dimension their blocks run, which must be the weight's innermost.
bool holds_scales(const View& v, const View& weight) {
  if (v.ndim != weight.ndim || v.ndim == 1) return is_contiguous(v) && is_contiguous(weight);
  const i64 bytes = bytes_of(weight.dtype);
  for (int d = 0; d < v.ndim; ++d) {
    const i64 stride = weight.strides[d] * weight.stride_bytes;
    const bool innermost = weight.shape[d] != 1 && stride == bytes;
    if (v.shape[d] * (innermost ? kScaleBlock : 1) != weight.shape[d]) return false;
    const i64 expected = v.strides[d] * v.stride_bytes * bytes * (innermost ? 1 : kScaleBlock);
    if (v.shape[d] != 1 && stride != expected) return false;
  }
  return true;
}

// The host's loops take any alignment, which weights mapped from a safetensors file may have.
bool is_reachable(const View& v, Device device, i64 count) {
  return v.device == device && (v.address || count == 0) &&
         (device.type == Device::kHost || is_multiple(v.address, bytes_of(real_part(v.dtype))));
}

bool is_writable(const View& v, Device device, i64 count) {
  return v.writable && is_reachable(v, device, count);
}

bool is_one_number(const View& v, Device device) {
  return is_writable(v, device, 1) && is_multiple(v.address, bytes_of(v.dtype)) &&
         element_count(v) == 1;
}

const char* check_grad(const Tensor& t, i64 count) {
  const Dtype weight = t.weight.dtype, grad = t.grad.dtype;
  const bool narrow_pair =
      is_float(weight) && is_float(grad) && weight != Dtype::kFloat64 && grad != Dtype::kFloat64;
  if (grad != weight && !narrow_pair) return "its gradient has an unsuitable dtype";
  if (!is_reachable(t.grad, t.weight.device, element_count(t.grad)))
    return "its gradient is null, misaligned or on another device";
  if (!t.sparse)
    return pairs_with(t.grad, t.weight, count) ? nullptr
                                               : "its gradient has another shape or layout";

  if (traits_of(t).sparse == Traversal::kDense) return "its rule takes no sparse gradient";
  if (t.grad.ndim != 2 || t.keys.ndim != 1 || t.keys.dtype != Dtype::kInt64 ||
      t.keys.shape[0] != t.grad.shape[0] || !is_reachable(t.keys, t.weight.device, t.keys.shape[0]))
    return "its sparse gradient needs one int64 key per row of values";
  const i64 width = t.grad.shape[1];
  if (count && !(width && count % width == 0 && is_contiguous(t.weight)))
    return "a sparse gradient needs a contiguous table of whole rows";
  if (element_count(t.grad) && !(is_contiguous(t.grad) && is_contiguous(t.keys)))
    return "its sparse gradient is not contiguous";
  if (t.state == Dtype::kUint8 && width % kScaleBlock) return "its rows split 8-bit blocks";
  return nullptr;
}

const char* check_state(const Tensor& t, i64 count) {
  const Device device = t.weight.device;
  const View &step = t.arrays[kCount], &memo = t.arrays[kMemo], &master = t.arrays[kMaster];
  const bool whole = step.dtype == Dtype::kInt32 || step.dtype == Dtype::kInt64;
  if (!is_one_number(step, device) || !(whole || step.dtype <= Dtype::kFloat32))
    return "its step count is not one writable number on its device";
  if (traits_of(t).has_memo && !(is_one_number(memo, device) && memo.dtype <= Dtype::kFloat32))
    return "the number that its rule keeps is not one writable float on its device";

  if (t.has_master) {
    const bool fits = t.weight.dtype == Dtype::kBfloat16
                          ? holds_low_bits(master, t.weight, count)
                          : t.weight.dtype == Dtype::kFloat16 && master.dtype == Dtype::kFloat32 &&
                                pairs_with(master, t.weight, count);
    if (!fits || !is_writable(master, device, count)) return "its master weights do not fit it";
  }

  const Traits& traits = traits_of(t);
  if (traits.slots == 0) return nullptr;
  const bool follows_weight = !is_float(t.weight.dtype) || t.weight.dtype == Dtype::kFloat64;
  if (follows_weight ? t.state != t.weight.dtype : t.state == Dtype::kFloat64)
    return "its state format does not suit its dtype";
  if (!follows_weight && !accepts_state(traits.narrowest_state, t.state))
    return "its rule does not accept this state format";
  for (int k = 0; k < traits.slots; ++k) {
    const View& slot = t.arrays[kSlots + k];
    if (!is_writable(slot, device, count))
      return "its state is null, misaligned, read-only or on another device";
    if (slot.dtype != t.state || !pairs_with(slot, t.weight, count))
      return "its state has another dtype, shape or layout";
    if (t.state != Dtype::kUint8) continue;
    const View& scales = t.arrays[kScales + k];
    if (scales.dtype != Dtype::kUint8 || !is_writable(scales, device, count) ||
        element_count(scales) != (count + kScaleBlock - 1) / kScaleBlock ||
        (count && !holds_scales(scales, t.weight)))
      return "its 8-bit scales are null or do not fit it";
  }
  return nullptr;
}

Variant variant_of(const Tensor& t) {
  const Dtype weight = real_part(t.weight.dtype);
  const Dtype arithmetic = weight == Dtype::kFloat64 ? weight : Dtype::kFloat32;
  const Traits& traits = traits_of(t);
  const Dtype state = traits.slots ? real_part(t.state) : arithmetic;
  return {t.formula,
          traits.slots,
          weight,
          real_part(t.grad.dtype),
          state,
          t.has_master,
          t.sparse ? traits.sparse : Traversal::kDense};
}

i64 stride_of(const View& v, int d) { return v.strides[d] * v.stride_bytes / bytes_of(v.dtype); }

// A stack of matrices. A vector's are its elements.
struct Stack {
  i64 matrices = 1, height = 1, width = 1, depth = 1;

  explicit Stack(const View& v) {
    const int leading = v.ndim < 2 ? v.ndim : v.ndim - 2;
    for (int d = 0; d < leading; ++d) matrices *= v.shape[d];
    if (v.ndim < 2) return;
    height = v.shape[leading], width = v.shape[leading + 1];
    if (matrices * height * width == 0 || height * width == 1) return;
    depth = stride_of(v, leading + (width > 1));
    if (height > 1 && stride_of(v, leading) != width * depth) depth = 0;  // It is transposed.
  }
};

// Whether a statistic lies as the weight would without dimension `summed`, which it may lack.
bool lies_like(const View& v, const View& weight, int summed) {
  if (v.ndim != weight.ndim && v.ndim != weight.ndim - 1) return false;
  for (int d = 0; d < weight.ndim; ++d) {
    if (d == summed || weight.shape[d] == 1) continue;
    const int own = d - (d > summed && v.ndim < weight.ndim);
    const i64 stride = stride_of(weight, d);
    const i64 shrunk = stride > stride_of(weight, summed) ? stride / weight.shape[summed] : stride;
    if (v.shape[own] != weight.shape[d] ||
        v.strides[own] * v.stride_bytes != shrunk * bytes_of(v.dtype))
      return false;
  }
  return true;
}

int statistics_count(const Tensor& t) {
  const Measured measured = traits_of(t).measured;
  return measured == Measured::kSlots                          ? 0
         : measured == Measured::kFactors && t.weight.ndim < 2 ? 1
                                                               : 2;
}

const char* check_statistics(const Tensor& t, i64 count) {
  const Measured measured = traits_of(t).measured;
  const bool is_factored = measured == Measured::kFactors;
  const bool pairs = !is_factored && t.stride == 1;
  const Stack stack(t.weight);
  if (!is_float(t.weight.dtype)) return "it is complex";
  const bool interleaves =
      stack.depth > 1 && !t.cut && stack.height <= kShortHeight && stack.width <= kNarrowWidth;
  if (is_factored ? stack.depth != 1 && !interleaves : !pairs && count && !is_contiguous(t.weight))
    return "it is not contiguous";
  const i64 together = interleaves ? stack.depth * stack.height * stack.width : 0;
  if (is_factored && std::max({stack.matrices, stack.height, stack.width, together}) >= 1 << 30)
    return "it has 2^30 or more rows, columns or matrices";
  for (int k = 0; k < statistics_count(t); ++k) {
    const View& v = t.arrays[kSlots + kStatistics + k];
    const i64 size = is_factored ? stack.matrices * (k ? stack.width : stack.height)
                                 : (count + t.stride - 1) / t.stride;
    if (v.dtype != statistics_dtype(variant_of(t), measured))
      return "its statistics have another dtype";
    const bool is_line = is_factored && t.weight.ndim > 1 && count;
    const bool fits =
        pairs ? pairs_with(v, t.weight, count)
              : element_count(v) == size && (is_line ? lies_like(v, t.weight, t.weight.ndim - 1 - k)
                                                     : size == 0 || is_contiguous(v));
    if (!fits || !is_writable(v, t.weight.device, size))
      return "its statistics have another shape, layout or device";
  }
  return nullptr;
}

const char* check(const Tensor& t, i64 count) {
  if (!is_float(real_part(t.weight.dtype))) return "it is not a floating-point array";
  if (!is_writable(t.weight, t.weight.device, count)) return "it is null, misaligned or read-only";
  if (count && !is_contiguous(t.weight) && !is_dense(t.weight, count)) return "it is not dense";
  if (const char* problem = check_grad(t, count)) return problem;
  if (const char* problem = check_state(t, count)) return problem;
  return traits_of(t).measured == Measured::kSlots ? nullptr : check_statistics(t, count);
}

}  // namespace
}  // namespace gpuopt
