// A planned step on the CPU.
#pragma once

#include <vector>

#include "../planner.h"
#include "isa.h"

namespace gpuopt::cpu {

// What this processor can run, fastest first. All give the same bits.
const std::vector<const Isa*>& supported_isas();

// Runs the sweeps of one stage. The groups follow `settings` in memory. `prepared` is scratch that
// must last from one stage to the next.
void run(const Table& table, i32 stage, const Settings& settings, std::vector<Prepared>& prepared,
         const Isa& isa, int threads);

}  // namespace gpuopt::cpu
