//! Compiling shaders, each once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Mutex;
use std::{env, fs, iter};

use moe_core::contract::Rehearsal;
use moe_core::internal::on_every_core;
use moe_core::{Error, ErrorKind, Result};
use wgpu::BufferBindingType;

use crate::runtime::context::{Context, lock};
use crate::shader::Shader;

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<Shader, Pipeline>>);

thread_local! {
    /// While this thread rehearses, the shaders that it would run, each with an op that needs it.
    static NOTES: RefCell<Option<HashMap<Shader, &'static str>>> = const { RefCell::new(None) };
}

/// Ends this thread's rehearsal, even if the work panics.
struct Rehearsing;

impl Drop for Rehearsing {
    fn drop(&mut self) {
        NOTES.take();
    }
}

/// Notes `shader` if this thread is rehearsing, and returns whether it is.
pub(crate) fn note(op: &'static str, shader: &Shader) -> bool {
    let add = |notes: &mut HashMap<_, _>| {
        if !notes.contains_key(shader) {
            notes.insert(shader.clone(), op);
        }
    };
    // A tensor in another thread-local value may be used as the thread ends.
    NOTES.try_with(|notes| notes.borrow_mut().as_mut().map(add).is_some()).unwrap_or(false)
}

impl Context {
    pub fn compile_for(&self, rehearsal: Rehearsal<'_>) -> Result<()> {
        NOTES.set(Some(HashMap::new()));
        let _rehearsing = Rehearsing;
        rehearsal.run()?;
        let shaders = NOTES.take().unwrap_or_default().into_iter().collect();
        on_every_core(shaders, |(shader, op)| self.pipeline(op, &shader).map(drop))
    }

    pub fn pipeline_count(&self) -> usize {
        lock(&self.pipelines.0).len()
    }

    pub fn pipeline(&self, op: &'static str, shader: &Shader) -> Result<Pipeline> {
        if let Some(pipeline) = lock(&self.pipelines.0).get(shader) {
            return Ok(pipeline.clone());
        }
        // Compiled outside the lock, so that other threads go on.
        let (text, name) = (shader.text(), shader.sources.first().map_or("", |source| source.name));
        if let Some(folder) = env::var_os("MOEKIT_WGSL_DIR") {
            save(Path::new(&folder), name, &text).map_err(|error| {
                Error::new(ErrorKind::File, op, format!("cannot write to MOEKIT_WGSL_DIR: {error}"))
            })?;
        }
        let pipeline = self.guard(op, || self.compile(shader, name, text))?;
        Ok(lock(&self.pipelines.0).entry(shader.clone()).or_insert(pipeline).clone())
    }

    fn compile(&self, shader: &Shader, name: &str, text: String) -> Pipeline {
        let (device, label) = (&self.device, Some(name));
        let pages = shader.operands.iter().flat_map(|operand| {
            iter::repeat_n(BufferBindingType::Storage { read_only: !operand.is_written }, operand.pages)
        });
        let buffers =
            iter::once(BufferBindingType::Uniform).chain(pages).map(|kind| wgpu::BindingType::Buffer {
                ty: kind,
                has_dynamic_offset: kind == BufferBindingType::Uniform,
                min_binding_size: None,
            });
        let codebooks = shader.uses_codebooks.then_some(wgpu::BindingType::Texture {
            sample_type: wgpu::TextureSampleType::Uint,
            view_dimension: wgpu::TextureViewDimension::D2,
            multisampled: false,
        });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        };
        let entries: Vec<_> = (0..).zip(buffers.chain(codebooks)).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });

        let source = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(text.into()) };
        // The counter that wgpu would add to each loop keeps drivers from unrolling it.
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        // SAFETY: bounds are still checked, and every loop ends: it steps up to a count that the host keeps well under
        // 2^32, or to an index that only a planner or a checked pattern wrote.
        let module = unsafe { device.create_shader_module_trusted(source, checks) };
        let layouts =
            wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { raw, layout }
    }
}

fn save(folder: &Path, name: &str, text: &str) -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    fs::create_dir_all(folder)?;
    fs::write(folder.join(format!("{}-{:016x}.wgsl", name.replace('/', "-"), hasher.finish())), text)
}
