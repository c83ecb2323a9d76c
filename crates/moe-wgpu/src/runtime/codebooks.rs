//! The large codebooks of the core's table, in one texture that a device uploads when it is opened.
//!
//! Neighbouring threads read unrelated entries. A texture is cached for that, whereas a uniform buffer serves one
//! address at a time. A storage buffer would do too, but a matmul can already need all eight of the default bindings.

use moe_core::internal::Format;
use wgpu::util::{DeviceExt, TextureDataOrder};

/// The bytes of a codebook that is a constant of its shaders instead.
pub(crate) const SMALL_BYTES: usize = 16;
/// The texels in a row. Caches hold tiles of a texture, so a codebook is a rectangle rather than one long row.
pub(crate) const WIDTH: usize = 32;
const ROW_BYTES: usize = WIDTH * size_of::<[u32; 2]>();

/// The formats that have a large codebook, with that codebook.
fn large_codebooks() -> impl Iterator<Item = (Format, &'static [u8])> {
    let all = Format::ALL.iter().map(|&format| (format, format.row().codebook));
    all.filter(|(_, codebook)| codebook.len() > SMALL_BYTES)
}

/// The row of the texture at which the codebook of `format` starts, if it is there.
pub(crate) fn first_row(format: Format) -> Option<usize> {
    let earlier = large_codebooks().take_while(|&(other, _)| other != format);
    (format.row().codebook.len() > SMALL_BYTES)
        .then(|| earlier.map(|(_, codebook)| codebook.len().div_ceil(ROW_BYTES)).sum())
}

/// Returns none if an application's limits leave no room for the texture. Every other format still works then.
pub(crate) fn upload(device: &wgpu::Device, queue: &wgpu::Queue) -> Option<wgpu::TextureView> {
    let mut bytes = Vec::new();
    for (_, codebook) in large_codebooks() {
        bytes.extend(codebook);
        bytes.resize(bytes.len().next_multiple_of(ROW_BYTES), 0);
    }
    let (width, height, limits) = (WIDTH as u32, (bytes.len() / ROW_BYTES) as u32, device.limits());
    if limits.max_sampled_textures_per_shader_stage == 0
        || limits.max_texture_dimension_2d < width.max(height)
    {
        return None;
    }
    let descriptor = wgpu::TextureDescriptor {
        label: Some("moekit codebooks"),
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: wgpu::TextureFormat::Rg32Uint,
        usage: wgpu::TextureUsages::TEXTURE_BINDING,
        view_formats: &[],
        texture_binding_view_dimension: None,
    };
    let texture = device.create_texture_with_data(queue, &descriptor, TextureDataOrder::LayerMajor, &bytes);
    Some(texture.create_view(&Default::default()))
}
