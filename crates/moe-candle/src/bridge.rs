//! Views of candle's tensors, and results in candle's storage. On the CPU that takes no `unsafe`.

use std::ops::{Deref, DerefMut};

use candle_core::{CpuStorage, Device, Storage, StorageRef, Tensor};
use moe_core::{Backend, DType, Layout, OwnedWeights, View, ViewMut};
use moe_cpu::Cpu;

use crate::{Result, invalid};

/// A back end that works in the memory of one of candle's devices.
pub trait Bridge: Backend {
    /// Dropping it tells candle that the work on it is queued.
    type Read<'a>: Deref<Target = Self::Memory>;
    type Write<'a>: DerefMut<Target = Self::Memory>;

    /// The `storage` is on this device, and holds f32, f16 or bf16.
    fn lend<'a>(&self, storage: &'a Storage) -> Result<Self::Read<'a>>;

    fn lend_mut<'a>(&self, storage: &'a mut Storage) -> Result<Self::Write<'a>>;

    /// Room for this many elements of a float `dtype`.
    fn storage(device: &Device, dtype: DType, count: usize) -> Result<Storage>;

    /// Quantised `weights` on this device.
    fn quantized(&self, weights: OwnedWeights<Cpu>) -> Result<OwnedWeights<Self>>;
}

impl Bridge for Cpu {
    type Read<'a> = &'a [u8];
    type Write<'a> = &'a mut [u8];

    fn lend<'a>(&self, storage: &'a Storage) -> Result<&'a [u8]> {
        match storage {
            Storage::Cpu(CpuStorage::F32(values)) => Ok(bytemuck::cast_slice(values)),
            Storage::Cpu(CpuStorage::F16(values)) => Ok(bytemuck::cast_slice(values)),
            Storage::Cpu(CpuStorage::BF16(values)) => Ok(bytemuck::cast_slice(values)),
            _ => unreachable!("the device and the dtype were checked"),
        }
    }

    fn lend_mut<'a>(&self, storage: &'a mut Storage) -> Result<&'a mut [u8]> {
        match storage {
            Storage::Cpu(CpuStorage::F32(values)) => Ok(bytemuck::cast_slice_mut(values)),
            Storage::Cpu(CpuStorage::F16(values)) => Ok(bytemuck::cast_slice_mut(values)),
            Storage::Cpu(CpuStorage::BF16(values)) => Ok(bytemuck::cast_slice_mut(values)),
            _ => unreachable!("`storage` made it"),
        }
    }

    fn storage(_: &Device, dtype: DType, count: usize) -> Result<Storage> {
        fn zeros<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
            bytemuck::allocation::try_zeroed_vec(count).map_err(|()| {
                let message = format!("cannot allocate {count} elements on the host");
                moe_core::Error::new(moe_core::ErrorKind::OutOfMemory, "MoeBlock", message).into()
            })
        }
        Ok(Storage::Cpu(match dtype {
            DType::F16 => CpuStorage::F16(zeros(count)?),
            DType::BF16 => CpuStorage::BF16(zeros(count)?),
            _ => CpuStorage::F32(zeros(count)?),
        }))
    }

    fn quantized(&self, weights: OwnedWeights<Cpu>) -> Result<OwnedWeights<Cpu>> {
        Ok(weights)
    }
}

/// A tensor that candle cannot change for now.
pub struct Locked<'a> {
    storage: StorageRef<'a>,
    layout: Layout,
}

/// Its memory.
pub struct Input<'a, B: Bridge>(B::Read<'a>, Layout);

impl<'a> Locked<'a> {
    /// The argument `name`, which must be on `device`.
    pub fn new(name: &str, tensor: &'a Tensor, device: &Device) -> Result<Self> {
        if !tensor.device().same_device(device) {
            let (own, wanted) = (tensor.device().location(), device.location());
            let other = if own == wanted { "another `Device` of " } else { "" };
            return Err(invalid(format!("`{name}` is on {other}{own:?}, but the block is on {wanted:?}")));
        }
        let dtype = match tensor.dtype() {
            candle_core::DType::F32 => DType::F32,
            candle_core::DType::F16 => DType::F16,
            candle_core::DType::BF16 => DType::BF16,
            other => {
                return Err(invalid(format!("`{name}` is {}, expected f32, f16 or bf16", other.as_str())));
            }
        };
        let (storage, layout) = tensor.storage_and_layout();
        let byte_offset = layout.start_offset() * dtype.size();
        Ok(Self { storage, layout: Layout::strided(dtype, layout.dims(), layout.stride(), byte_offset)? })
    }

    pub fn input<B: Bridge>(&self, backend: &B) -> Result<Input<'_, B>> {
        Ok(Input(backend.lend(&self.storage)?, self.layout))
    }
}

impl<B: Bridge> Input<'_, B> {
    pub fn view(&self) -> Result<View<'_, B>> {
        Ok(View::new(&*self.0, self.1)?)
    }
}

/// A contiguous result that is not yet a tensor.
pub struct Fresh {
    pub storage: Storage,
    pub layout: Layout,
}

/// Its memory.
pub struct Output<'a, B: Bridge>(B::Write<'a>, Layout);

impl Fresh {
    /// In the shape and the dtype of `view`.
    pub fn like<B: Bridge>(device: &Device, view: View<'_, B>) -> Result<Self> {
        let layout = Layout::contiguous(view.dtype(), view.shape())?;
        Ok(Self { storage: B::storage(device, view.dtype(), layout.element_count())?, layout })
    }

    pub fn output<B: Bridge>(&mut self, backend: &B) -> Result<Output<'_, B>> {
        Ok(Output(backend.lend_mut(&mut self.storage)?, self.layout))
    }
}

impl<B: Bridge> Output<'_, B> {
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, B>> {
        Ok(ViewMut::new(&mut *self.0, self.1)?)
    }
}
