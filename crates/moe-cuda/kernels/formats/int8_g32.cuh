// Unsigned 8-bit integers in order, with a scale and a zero point for each 32.
#pragma once
#include "formats/int4.cuh"

struct Int8G32 : Integers<8, 32> {};
