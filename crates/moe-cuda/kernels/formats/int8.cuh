// Unsigned 8-bit integers in order, with a scale and a zero point for each 128.
#pragma once
#include "formats/int4.cuh"

struct Int8 : Integers<8, 128> {};
