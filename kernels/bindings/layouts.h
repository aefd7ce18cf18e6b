// Describes the compiled tables and formulas, so that Python can check its own against them.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

#include "../cpu/lanes.h"

#include "../factors.h"
#include "../planner.h"
#include "../traits.h"

namespace gpuopt::python {

// For each formula, its name and the other fields of its `Traits`.
inline nanobind::list describe_formulas() {
  nanobind::list formulas;
  for (const Traits& t : all_traits()) {
    nanobind::list codings;
    for (int k = 0; k < t.slots; ++k) codings.append(int(t.codings[k]));
    formulas.append(nanobind::make_tuple(
        t.name, nanobind::make_tuple(codings, int(t.narrowest_state), int(t.sparse), t.has_memo,
                                     int(t.first_sweep), int(t.measured))));
  }
  return formulas;
}

// Sizes as "Row", offsets as "Row.weight", and flags as "Row::kSparse".
inline nanobind::dict describe_layouts() {
  nanobind::dict found;
#define SIZE(type) found[#type] = sizeof(type)
#define OFFSET(type, field) found[#type "." #field] = offsetof(type, field)
#define FLAG(name) found[#name] = u32(name)
  SIZE(Row), SIZE(Scalar), SIZE(Group), SIZE(Settings), SIZE(Prepared);
  OFFSET(Row, weight), OFFSET(Row, grad), OFFSET(Row, master), OFFSET(Row, slots);
  OFFSET(Row, scales), OFFSET(Row, count), OFFSET(Row, size), OFFSET(Row, keys);
  OFFSET(Row, entries), OFFSET(Row, width), OFFSET(Row, norm_weight), OFFSET(Row, seed);
  OFFSET(Row, group), OFFSET(Row, flags), OFFSET(Row, count_dtype);
  OFFSET(Row, memo), OFFSET(Row, memo_dtype), OFFSET(Row, position), OFFSET(Row, depth);
  OFFSET(Row, fresh), OFFSET(Row, means), OFFSET(Row, scratch), OFFSET(Row, matrices);
  OFFSET(Row, height), OFFSET(Row, whole_height), OFFSET(Row, whole_width);
  OFFSET(Scalar, constant), OFFSET(Scalar, address), OFFSET(Scalar, dtype);
  OFFSET(Group, lr), OFFSET(Group, weight_decay), OFFSET(Group, numbers), OFFSET(Group, formula);
  OFFSET(Group, flags);
  OFFSET(Settings, max_norm), OFFSET(Settings, grad_scale), OFFSET(Settings, found_inf);
  OFFSET(Settings, norm), OFFSET(Settings, skipped), OFFSET(Settings, sums);
  SIZE(Totals), OFFSET(Totals, sums), OFFSET(Totals, size), FLAG(kMeasuredElements);
  found["Prepared.coefficients"] = offsetof(Prepared, float32);
  OFFSET(Prepared, key), OFFSET(Prepared, flags), OFFSET(Prepared, scratch);
  FLAG(Row::kWrittenAligned), FLAG(Row::kGradAligned), FLAG(Row::kSparse), FLAG(Row::kFloat64);
  FLAG(Row::kAbsorbs), FLAG(Row::kLeadsRows), FLAG(Row::kLeadsColumns);
  FLAG(SweepKind::kFactor), FLAG(SweepKind::kTotalFactors), FLAG(SweepKind::kKeepFactors);
  FLAG(kRunRows), FLAG(kNarrowWidth), FLAG(kShortHeight), FLAG(kTotalColumns), FLAG(kSummedColumns),
      FLAG(kStatistics);
  FLAG(SweepKind::kNorm), FLAG(SweepKind::kMeasure), FLAG(SweepKind::kUpdate),
      FLAG(SweepKind::kEmit), FLAG(SweepKind::kAbsorb);
  FLAG(kNormStage), FLAG(kPreviewStage), FLAG(kMeasureStage), FLAG(kUpdateStage);
  FLAG(Field::kCount), FLAG(Field::kMemo), FLAG(Field::kMaster), FLAG(Field::kSlots),
      FLAG(Field::kScales);
  FLAG(Group::kMaximize), FLAG(Group::kDecoupledDecay), FLAG(Group::kCautiousDecay);
  FLAG(Prepared::kSkip), FLAG(Prepared::kL2), FLAG(Prepared::kAlternative);
  FLAG(Prepared::kNeedsDenormals), FLAG(Prepared::kUnusualRoot), FLAG(Prepared::kCautious);
#undef SIZE
#undef OFFSET
#undef FLAG
  return found;
}

}  // namespace gpuopt::python
