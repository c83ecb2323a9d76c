// What a shader with cooperative matrices starts with. They need only a subgroup to branch as one, which naga cannot tell.

enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
