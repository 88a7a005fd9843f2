// Which CPUs the kernels are compiled for, and running them as if on each.
//
// A kernel's file includes this before any Highway header.
#pragma once

#include <functional>
#include <string_view>

// Kernels use at most eight 32-bit lanes, so they are built for SSE4, AVX2, NEON and a portable
// fallback alone. Targets go by Highway's bits, as their names differ between its versions: x86
// has bits 0 to 14, of which 9 is AVX2 and 11 is SSE4; Arm's SVE starts at 15; 28 and 29 are NEON.
#define HWY_DISABLED_TARGETS (((1LL << 60) - 1) & ~((1LL << 9) | (1LL << 11) | (3LL << 28)))

namespace shoestring {

// Calls `use(name)` once for each target that this CPU can run, with all kernels switched to it.
// For tests: nothing else may run kernels meanwhile.
void for_each_target(const std::function<void(std::string_view)>& use);

}  // namespace shoestring
