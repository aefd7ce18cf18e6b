// A planned step on the CPU.
#pragma once

#include <vector>

#include "../planner.h"
#include "isa.h"

namespace gpuopt::cpu {

// What this processor can run, fastest first. All give the same bits.
const std::vector<const Isa*>& supported_isas();

// Runs the sweeps of one stage, or of those from the preview to the update. The groups follow
// `settings` in memory. `prepared` is scratch that must last from one stage to the next.
void run(const Table& table, i32 first_stage, i32 last_stage, const Settings& settings,
         std::vector<Prepared>& prepared, const Isa& isa, int threads);

}  // namespace gpuopt::cpu
