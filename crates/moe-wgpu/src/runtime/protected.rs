//! Keeping an application from writing the indices that shaders trust.
//!
//! Whoever has a `wgpu::Buffer` can write it, and shaders loop up to the bounds that they find in a `Groups`, a routing
//! or a sparse pattern. So such a buffer is never handed out. An application that asks for it gets a copy, which is
//! made at the first request and refreshed after every write to the original.

use std::sync::OnceLock;

use super::context::{Context, buffer};

pub(crate) struct Protected {
    original: wgpu::Buffer,
    copy: OnceLock<wgpu::Buffer>,
}

impl Protected {
    pub fn new(original: &wgpu::Buffer) -> Self {
        Self { original: original.clone(), copy: OnceLock::new() }
    }

    /// The copy, as of the work submitted so far.
    pub fn copy(&self, context: &Context) -> &wgpu::Buffer {
        let copy = self.copy.get_or_init(|| {
            let (bytes, usage) = (self.original.size() as usize, self.original.usage());
            // `raw_buffer` cannot fail. If this does, wgpu gives an invalid buffer, and reports any use of it.
            context.ignoring_errors(|| buffer(&context.device, bytes, usage))
        });
        self.refresh(context);
        copy
    }

    /// Brings the copy, if there is one, up to date with the work submitted so far.
    pub fn refresh(&self, context: &Context) {
        let Some(copy) = self.copy.get() else { return };
        // An application may have destroyed its copy, which must not fail the op that wrote the original.
        context.ignoring_errors(|| {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(&self.original, 0, copy, 0, copy.size());
            context.queue.raw.submit([encoder.finish()]);
        });
    }
}
