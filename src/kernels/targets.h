// Which CPUs the kernels are compiled for.
//
// A kernel's file includes this before any Highway header.
#pragma once

// Kernels are built for SSE4, AVX2, NEON and a portable fallback. Most use at most eight 32-bit
// lanes; a file that gains from AVX-512 defines SHOESTRING_WIDE_KERNELS first. Targets go by
// Highway's bits, as their names differ between its versions: x86 has bits 0 to 14, of which 8 is
// AVX-512, 9 is AVX2 and 11 is SSE4; Arm's SVE starts at 15; 28 and 29 are NEON.
#ifdef SHOESTRING_WIDE_KERNELS
#define SHOESTRING_X86_TARGETS ((1LL << 8) | (1LL << 9) | (1LL << 11))
#else
#define SHOESTRING_X86_TARGETS ((1LL << 9) | (1LL << 11))
#endif
#define HWY_DISABLED_TARGETS (((1LL << 60) - 1) & ~(SHOESTRING_X86_TARGETS | (3LL << 28)))
