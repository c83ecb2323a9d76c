// GGUF's Q5_0: 5-bit codes less 16, with an f16 scale for each 32.
#pragma once
#include "formats/q4_0.cuh"

struct Q5_0 : SmallBlocks<5, false> {};
