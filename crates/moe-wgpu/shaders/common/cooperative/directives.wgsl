// What a shader with cooperative matrices starts with. They need uniform control flow only within a subgroup, which
// naga cannot prove, so its diagnostic is off.

enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
