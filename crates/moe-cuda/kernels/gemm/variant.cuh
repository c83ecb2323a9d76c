// The problem that this kernel is compiled for. Only a file with an entry point includes this, after its templates.
//
// The host sets FORM, GATHERED, EXTRAS, NONLINEARITY, GATED and WeightFormat: see gemm/problem.cuh.
#pragma once
#include "gemm/problem.cuh"
#include "settings.cuh"

using Gemm = GemmProblem<FORM, GATHERED, EXTRAS, Activation<NONLINEARITY, GATED>, WeightFormat>;
