//! The collectives over NCCL, from one GPU's memory to another's.

mod library;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::{fmt, thread};

use cudarc::driver::sys::{self as driver, CUresult};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use moe_core::contract::{Device, Memory};
use moe_core::{Error, ErrorKind, Result, Tensor};
use moe_cuda::Cuda;

use crate::agreement::{Statement, settle};
use crate::transfer::{check_all_reduce, check_all_to_all};
use crate::{Collectives, Ranks, invalid};
use library::{Library, Status};

/// NCCL between the GPUs of some ranks, on the stream of a [`Cuda`]. Counts and failures travel between the hosts.
///
/// NCCL is loaded at run time: from `MOEKIT_NCCL`, the library or its folder, or else from where NVRTC is looked for.
/// A transfer returns once it has ended, so that a failure of the network is an error and no endless wait.
pub struct Nccl {
    /// It is dropped first, which fails the calls of any rank that is still at work. NCCL might wait for that rank.
    ranks: Box<dyn Ranks>,
    communicator: Communicator,
}

struct Communicator {
    library: &'static Library,
    handle: ncclComm_t,
    device: Cuda,
    has_failed: Cell<bool>,
}

impl Nccl {
    /// Connects `device` to those of the other `ranks`, an `Mpi` for example. All of them must call it.
    ///
    /// Each rank needs a GPU of its own, unless each has its own `NCCL_HOSTID`.
    pub fn new(device: &Cuda, ranks: impl Ranks + 'static) -> Result<Self> {
        let prepare = || {
            let (library, mut id) = (Library::get()?, ncclUniqueId { internal: [0; 128] });
            let current = Current::new(device)?;
            if ranks.rank() == 0 {
                // SAFETY: `id` is writable.
                library.check(unsafe { (library.unique_id)(&mut id) }, "making an id")?;
            }
            let data = id.internal.map(|byte| byte.to_ne_bytes()[0]).to_vec();
            Ok(((library, current), Statement { terms: Vec::new(), data }))
        };
        let ((library, _current), ids) = settle(&ranks, "`Nccl::new`", prepare())?;
        let id = <[u8; 128]>::try_from(&ids[0][..]).map_err(|_| invalid("rank 0 sent no id of NCCL's"))?;
        let (id, mut handle) = (ncclUniqueId { internal: id.map(|byte| byte as c_char) }, null_mut());
        // SAFETY: `handle` is writable, and the GPU's context is current.
        let status =
            unsafe { (library.create)(&mut handle, ranks.size() as c_int, id, ranks.rank() as c_int) };
        library
            .check(status, "connecting the ranks, which each need a GPU of their own,")
            .inspect_err(|error| ranks.abort(error))?;
        let communicator =
            Communicator { library, handle, device: device.clone(), has_failed: Cell::new(false) };
        Ok(Self { ranks: Box::new(ranks), communicator })
    }

    /// Where `tensor`, the argument `name`, starts. It must be of our stream.
    fn address(&self, name: &str, tensor: &Tensor<Cuda>) -> Result<usize> {
        let memory = tensor.view().memory();
        self.communicator.device.check_memory("nccl", name, memory).map(|()| memory.address())
    }
}

impl Communicator {
    /// Lets `queue` put a transfer on the stream, and waits for its end.
    fn run(&self, step: &str, queue: impl FnOnce(*mut c_void) -> Status) -> Result<()> {
        if self.has_failed.get() {
            return Err(Error::new(ErrorKind::Device, "nccl", "an earlier transfer failed"));
        }
        let _current = Current::new(&self.device)?;
        let result = self.library.check(queue(self.device.raw_stream()), step).and_then(|()| self.wait(step));
        if result.is_err() {
            self.has_failed.set(true);
            // SAFETY: the communicator is ours, and `has_failed` bars any later use. This ends its kernels, which
            // would otherwise outlive the tensors that they use.
            unsafe { (self.library.abort)(self.handle) };
        }
        result
    }

    /// A plain wait for the stream would never end if the network failed.
    fn wait(&self, step: &str) -> Result<()> {
        loop {
            let mut late: Status = 0;
            // SAFETY: the stream and the communicator are alive, and `late` has the size of an `ncclResult_t`.
            let (stream, status) = unsafe {
                let stream = driver::cuStreamQuery(self.device.raw_stream().cast());
                (stream, (self.library.late_error)(self.handle, (&raw mut late).cast()))
            };
            self.library.check(status, step)?;
            self.library.check(late, step)?;
            match stream {
                CUresult::CUDA_ERROR_NOT_READY => thread::yield_now(),
                ended => return check_driver(ended, step),
            }
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.has_failed.get()
            && let Ok(_current) = Current::new(&self.device)
        {
            // SAFETY: the communicator is ours, and is not used again.
            unsafe { (self.library.destroy)(self.handle) };
        }
    }
}

impl Ranks for Nccl {
    fn rank(&self) -> usize {
        self.ranks.rank()
    }

    fn size(&self) -> usize {
        self.ranks.size()
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.ranks.all_gather(message)
    }

    fn abort(&self, cause: &Error) {
        self.ranks.abort(cause);
    }
}

impl Collectives<Cuda> for Nccl {
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<Cuda>],
        received: &[usize],
        inputs: &[Tensor<Cuda>],
        sent: &[usize],
    ) -> Result<()> {
        let parts = check_all_to_all([self.rank(), self.size()], (outputs, received), (inputs, sent))?;
        let addresses = |(out, x)| Ok([self.address("outputs", out)?, self.address("inputs", x)?]);
        let addresses = outputs.iter().zip(inputs).map(addresses).collect::<Result<Vec<_>>>()?;
        let (&Communicator { library, handle, .. }, bytes) = (&self.communicator, ncclDataType_t::ncclUint8);
        // SAFETY: each part was checked to lie within its tensor, which stays borrowed until the transfer has ended.
        // A group that was started is always ended.
        self.communicator.run("an exchange", |stream| unsafe {
            let mut status = (library.start_group)();
            if status != 0 {
                return status;
            }
            for ([received, sent], [out, x]) in parts.iter().zip(addresses) {
                for (peer, (received, sent)) in (0..).zip(received.iter().zip(sent)) {
                    if status == 0 && !sent.is_empty() {
                        let start = (x + sent.start) as *const c_void;
                        status = (library.send)(start, sent.len(), bytes, peer, handle, stream.cast());
                    }
                    if status == 0 && !received.is_empty() {
                        let start = (out + received.start) as *mut c_void;
                        status = (library.receive)(start, received.len(), bytes, peer, handle, stream.cast());
                    }
                }
            }
            let ended = (library.end_group)();
            if status == 0 { ended } else { status }
        })
    }

    fn all_reduce(&self, values: &mut Tensor<Cuda>) -> Result<()> {
        check_all_reduce(values)?;
        let (start, count) =
            (self.address("values", values)? as *mut c_void, values.shape().iter().product());
        let &Communicator { library, handle, .. } = &self.communicator;
        let (dtype, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
        // SAFETY: the tensor has `count` floats, and stays borrowed until the transfer has ended.
        self.communicator.run("a sum", |stream| unsafe {
            (library.all_reduce)(start, start, count, dtype, sum, handle, stream.cast())
        })
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Nccl(rank {} of {}, {:?})", self.rank(), self.size(), self.communicator.device)
    }
}

/// Makes a GPU current on this thread, which is how NCCL learns of it, and restores the caller's as it drops.
struct Current;

impl Current {
    fn new(device: &Cuda) -> Result<Self> {
        // SAFETY: `device` keeps its context alive, and outlives each guard.
        let status = unsafe { driver::cuCtxPushCurrent_v2(device.raw_context().cast()) };
        check_driver(status, "selecting the GPU").map(|()| Self)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made the guard, which never leaves the function that made it.
        unsafe { driver::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

fn check_driver(status: CUresult, step: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::new(ErrorKind::Device, "nccl", format!("{step} failed: the GPU reports {status:?}"))),
    }
}
