//! moekit's CUDA back end on candle's stream and memory.
//!
//! candle's default stream is CUDA's per-thread one. Its handle means the stream of whichever thread uses it, so one
//! [`Cuda`] on that handle queues beside candle's own work on every thread.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaDevice, CudaStorage, Device, Storage};
use moe_core::{DType, OwnedWeights, bf16, f16};
use moe_cpu::Cpu;
use moe_cuda::{Cuda, CudaBuffer, CudaMemory};

use crate::Result;
use crate::bridge::Bridge;

/// The back end on the stream of `device`.
///
/// # Safety
/// `device`, or a clone, must outlive the result and all that is made on it.
pub unsafe fn open(device: &CudaDevice) -> Result<Cuda> {
    // Each GPU keeps its compiled kernels for the life of the process.
    static GPUS: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());
    let (stream, mut gpus) = (device.cuda_stream(), GPUS.lock().unwrap_or_else(PoisonError::into_inner));
    let gpu = match gpus.entry(stream.context().ordinal()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(slot) => slot.insert(Cuda::new(stream.context().ordinal())?),
    };
    // SAFETY: the device keeps its stream alive.
    Ok(unsafe { gpu.on_stream(stream.cu_stream().cast()) }?)
}

/// One of candle's slices.
pub struct Lent<'a> {
    buffer: CudaBuffer,
    /// It records the use for candle's other streams.
    _record: SyncOnDrop<'a>,
}

impl Deref for Lent<'_> {
    type Target = CudaMemory;

    fn deref(&self) -> &CudaMemory {
        &self.buffer
    }
}

impl DerefMut for Lent<'_> {
    fn deref_mut(&mut self) -> &mut CudaMemory {
        &mut self.buffer
    }
}

fn borrow<'a>(cuda: &Cuda, (address, record): (u64, SyncOnDrop<'a>), bytes: usize) -> Result<Lent<'a>> {
    // SAFETY: the slice is borrowed until the work is queued, and is freed in the order of its stream, which is ours.
    // Outputs are new, so they overlap nothing.
    Ok(Lent { buffer: unsafe { cuda.borrow_memory(address, bytes) }?, _record: record })
}

impl Bridge for Cuda {
    type Read<'a> = Lent<'a>;
    type Write<'a> = Lent<'a>;

    fn lend<'a>(&self, storage: &'a Storage) -> Result<Lent<'a>> {
        fn shared<'a, T>(cuda: &Cuda, slice: &'a CudaSlice<T>) -> Result<Lent<'a>> {
            borrow(cuda, slice.device_ptr(slice.stream()), slice.num_bytes())
        }
        match storage {
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(slice), .. }) => shared(self, slice),
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F16(slice), .. }) => shared(self, slice),
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::BF16(slice), .. }) => shared(self, slice),
            _ => unreachable!("the device and the dtype were checked"),
        }
    }

    fn lend_mut<'a>(&self, storage: &'a mut Storage) -> Result<Lent<'a>> {
        fn unique<'a, T>(cuda: &Cuda, slice: &'a mut CudaSlice<T>) -> Result<Lent<'a>> {
            // SAFETY: the stream lies behind the slice's own `Arc`, which cannot change while the slice is borrowed.
            let (stream, bytes): (&'a CudaStream, _) =
                (unsafe { &*Arc::as_ptr(slice.stream()) }, slice.num_bytes());
            borrow(cuda, slice.device_ptr_mut(stream), bytes)
        }
        match storage {
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(slice), .. }) => unique(self, slice),
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F16(slice), .. }) => unique(self, slice),
            Storage::Cuda(CudaStorage { slice: CudaStorageSlice::BF16(slice), .. }) => unique(self, slice),
            _ => unreachable!("`storage` made it"),
        }
    }

    fn storage(device: &Device, dtype: DType, count: usize) -> Result<Storage> {
        let device = device.as_cuda_device()?;
        // SAFETY: any bits are a float, and the op that gets this memory writes all of it.
        let slice = unsafe {
            match dtype {
                DType::F16 => CudaStorageSlice::F16(device.alloc::<f16>(count)?),
                DType::BF16 => CudaStorageSlice::BF16(device.alloc::<bf16>(count)?),
                _ => CudaStorageSlice::F32(device.alloc::<f32>(count)?),
            }
        };
        Ok(Storage::Cuda(CudaStorage { slice, device: device.clone() }))
    }

    fn quantized(&self, weights: OwnedWeights<Cpu>) -> Result<OwnedWeights<Self>> {
        Ok(weights.to_device(self)?)
    }
}
