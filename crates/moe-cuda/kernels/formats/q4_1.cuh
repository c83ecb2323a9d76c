// GGUF's Q4_1: 4-bit codes, with an f16 scale and an f16 offset for each 32.
#pragma once
#include "formats/q4_0.cuh"

struct Q4_1 : SmallBlocks<4, true> {};
