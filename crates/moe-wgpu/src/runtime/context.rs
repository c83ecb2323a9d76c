//! A device, what it can do, and its errors.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use moe_core::{Error, ErrorKind, Result};
use wgpu::{BufferUsages, CooperativeScalarType, ErrorFilter, Features};

use crate::adapter::{Opened, unavailable};
use crate::launch::operand::BINDING_ALIGNMENT;
use crate::launch::{MAX_OPERANDS, THREADS};
use crate::runtime::codebooks;
use crate::runtime::queue::Queue;
use crate::shader::pipelines::Pipelines;

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: Queue,
    pub pipelines: Pipelines,
    pub limits: wgpu::Limits,
    pub has_subgroups: bool,
    pub matrices: Option<CooperativeMatrices>,
    pub description: String,
    /// What is bound for an input and for an output that has no elements. wgpu keeps the two uses apart.
    pub placeholders: [wgpu::Buffer; 2],
    /// None if the device's limits allow no such texture.
    pub codebooks: Option<wgpu::TextureView>,
    /// When the last timing ended.
    pub last_timed: Mutex<Option<Instant>>,
    /// What a timing clears to empty the caches. It is kept, because the GPU would idle while it is allocated again.
    pub flush_buffer: Mutex<Option<wgpu::Buffer>>,
    /// None for an application's device. It is the last field, so that it is dropped last.
    pub opened: Option<Opened>,
}

/// Cooperative matrices of f16 with f32 accumulators.
#[derive(Clone, Copy)]
pub(crate) struct CooperativeMatrices {
    /// The rows and the columns of each.
    pub size: u32,
    /// The likely width of a subgroup. Only speed depends on it.
    pub subgroup_width: u32,
}

impl Context {
    pub fn new(adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let (info, limits) = (device.adapter_info(), device.limits());
        check_limits(&info.name, &limits)?;
        let has_subgroups = device.features().contains(Features::SUBGROUP);
        let matrices = CooperativeMatrices::of(adapter, device);
        let shaders = match matrices {
            Some(CooperativeMatrices { size, .. }) => {
                format!("subgroups and {size}x{size} cooperative matrices")
            }
            None => if has_subgroups { "subgroups" } else { "portable shaders" }.into(),
        };
        let placeholder = || buffer(device, MAX_OPERANDS * BINDING_ALIGNMENT, BufferUsages::STORAGE);
        guard(device, "wgpu", || Self {
            device: device.clone(),
            queue: Queue::new(device, queue),
            pipelines: Pipelines::default(),
            limits,
            has_subgroups,
            matrices,
            description: format!("{} on {:?}, {shaders}", info.name, info.backend),
            placeholders: [placeholder(), placeholder()],
            codebooks: codebooks::upload(device, queue),
            last_timed: Mutex::default(),
            flush_buffer: Mutex::default(),
            opened: None,
        })
    }

    /// Runs calls into wgpu, and returns the error that it would otherwise panic with, or keep quiet about.
    pub fn guard<T>(&self, op: &'static str, calls: impl FnOnce() -> T) -> Result<T> {
        guard(&self.device, op, calls)
    }

    /// Runs calls into wgpu, and keeps their errors from the device's handler, which by default panics.
    pub fn ignoring_errors<T>(&self, calls: impl FnOnce() -> T) -> T {
        in_error_scopes(&self.device, calls).0
    }

    /// Waits for all that has been submitted.
    pub fn wait(&self, op: &'static str) -> Result<()> {
        let all = wgpu::PollType::wait_indefinitely;
        // wgpu's own `poll` panics if the device is lost meanwhile.
        let outcome = self.guard(op, || match self.device.as_core() {
            Some(core) => {
                core.poll(wgpu::wgt::PollType::wait_indefinitely()).map_err(|error| error.to_string())
            }
            None => self.device.poll(all()).map_err(|error| error.to_string()),
        })?;
        outcome.map(drop).map_err(|cause| Error::new(ErrorKind::Device, op, cause))
    }
}

impl CooperativeMatrices {
    fn of(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Option<Self> {
        let needed = Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
        let (info, kinds) = (device.adapter_info(), adapter.cooperative_matrix_properties());
        let is_offered = |&size: &u32| {
            kinds.iter().any(|kind| {
                [kind.m_size, kind.n_size, kind.k_size] == [size; 3]
                    && (kind.ab_type, kind.cr_type)
                        == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let size = [16, 8].into_iter().find(is_offered).filter(|_| device.features().contains(needed))?;
        Some(Self { size, subgroup_width: 32.max(info.subgroup_min_size).min(info.subgroup_max_size) })
    }
}

fn check_limits(name: &str, limits: &wgpu::Limits) -> Result<()> {
    let needs = [
        ("storage buffers in a shader", limits.max_storage_buffers_per_shader_stage, 8),
        ("threads in a workgroup", limits.max_compute_invocations_per_workgroup, THREADS as u32),
        ("threads along a workgroup", limits.max_compute_workgroup_size_x, THREADS as u32),
        ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, 16 << 10),
        ("workgroups along a dispatch", limits.max_compute_workgroups_per_dimension, 1),
        (
            "bytes in a binding",
            limits.max_storage_buffer_binding_size.min(1 << 30) as u32,
            BINDING_ALIGNMENT as u32,
        ),
    ];
    match needs.into_iter().find(|(_, limit, needed)| limit < needed) {
        Some((what, limit, needed)) => {
            Err(unavailable(format!("{name} allows {limit} {what}, but {needed} are needed")))
        }
        None => Ok(()),
    }
}

fn in_error_scopes<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> (T, Option<wgpu::Error>) {
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
    let [validation, internal, memory] = filters.map(|filter| device.push_error_scope(filter));
    let result = calls();
    let errors = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
    (result, errors.into_iter().flatten().next())
}

fn guard<T>(device: &wgpu::Device, op: &'static str, calls: impl FnOnce() -> T) -> Result<T> {
    let (result, error) = in_error_scopes(device, calls);
    let (kind, message) = match error {
        Some(wgpu::Error::OutOfMemory { .. }) => {
            (ErrorKind::OutOfMemory, "the device is out of memory".into())
        }
        // A lost device reports nothing to a scope, and does nothing.
        _ if device.as_core().is_some_and(|core| !core.is_valid()) => {
            (ErrorKind::Device, "the device is lost".into())
        }
        Some(error) => (ErrorKind::Device, error.to_string().trim().to_owned()),
        None => return Ok(result),
    };
    Err(Error::new(kind, op, message))
}

pub(crate) fn buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> wgpu::Buffer {
    let size = bytes as u64;
    device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("moekit"),
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// Nothing that is locked here is ever left half changed, so a panic elsewhere does not matter.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
