// GGUF's Q5_1: 5-bit codes, with an f16 scale and an f16 offset for each 32.
#pragma once
#include "formats/q4_0.cuh"

struct Q5_1 : SmallBlocks<5, true> {};
