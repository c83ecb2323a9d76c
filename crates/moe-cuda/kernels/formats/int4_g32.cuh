// Unsigned 4-bit integers in order, with a scale and a zero point for each 32.
#pragma once
#include "formats/int4.cuh"

struct Int4G32 : Integers<4, 32> {};
