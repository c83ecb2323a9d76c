//! The collectives over MPI.

use std::io::{self, Write};
use std::marker::PhantomData;
use std::{fmt, thread};

use moe_core::contract::Device;
use moe_core::{Error, ErrorKind, Result, Tensor};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::request::{self, WaitGuard};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use mpi::{Count, Threading};

use crate::transfer::{Parts, check_all_reduce, check_all_to_all};
use crate::{Collectives, Ranks};

/// MPI counts in 32 bits, so longer messages are cut into pieces.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// In place of the length of a message, from a rank that is leaving.
const LEAVING: i64 = -1;

/// The ranks that `mpirun` started, or this process alone. Tensors of any back end travel through host memory.
///
/// Dropping it waits for the other ranks to drop theirs, and fails their next [`Ranks::all_gather`], with which
/// every pass starts. A panic ends the whole job, and so does an error inside MPI. It stays on the thread that made it.
pub struct Mpi {
    world: SimpleCommunicator,
    local_rank: usize,
    /// Some MPIs' handles are integers, which Rust would let other threads use.
    _on_one_thread: PhantomData<*const ()>,
    /// Its drop finalises MPI, so it comes last.
    _universe: Universe,
}

impl Mpi {
    /// Starts MPI, which a process can do only once.
    pub fn new() -> Result<Self> {
        // The CPU back end has threads, but none of them calls MPI.
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "mpi", "MPI has already been started in this process")
        })?;
        let world = universe.world();
        let local_rank = world.split_shared(world.rank()).rank() as usize;
        // A copy, so that our messages never meet the application's.
        Ok(Self { world: world.duplicate(), local_rank, _on_one_thread: PhantomData, _universe: universe })
    }

    /// This rank's number among those on its machine, to choose a GPU by.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn lengths(&self, own: i64) -> Vec<i64> {
        let mut lengths = vec![0; self.size()];
        self.world.all_gather_into(&own, &mut lengths[..]);
        lengths
    }

    fn exchange(&self, mut out: &mut [u8], x: &[u8], [received, sent]: &[Parts; 2]) {
        request::scope(|scope| {
            // Each waits for its message as it is dropped.
            let (mut receives, mut sends) = (Vec::new(), Vec::new());
            for (rank, (received, sent)) in received.iter().zip(sent).enumerate() {
                let peer = self.world.process_at_rank(rank as i32);
                let own = out.split_off_mut(..received.len()).expect("the parts cover the output");
                for piece in own.chunks_mut(MAX_MESSAGE_BYTES) {
                    receives.push(WaitGuard::from(peer.immediate_receive_into(scope, piece)));
                }
                for piece in x[sent.clone()].chunks(MAX_MESSAGE_BYTES) {
                    sends.push(WaitGuard::from(peer.immediate_send(scope, piece)));
                }
            }
        });
    }
}

impl Ranks for Mpi {
    fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    fn size(&self) -> usize {
        self.world.size() as usize
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths = self.lengths(message.len() as i64);
        if let Some(rank) = lengths.iter().position(|&length| length == LEAVING) {
            return Err(Error::new(ErrorKind::Unavailable, "mpi", format!("rank {rank} has left the job")));
        }
        let total: i64 = lengths.iter().sum();
        if total > Count::MAX.into() {
            let message =
                format!("the ranks' messages have {total} bytes, above the limit of {}", Count::MAX);
            return Err(Error::new(ErrorKind::InvalidArgument, "mpi", message));
        }
        let counts: Vec<_> = lengths.iter().map(|&length| length as Count).collect();
        let starts: Vec<_> =
            counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
        let mut all = vec![0u8; total as usize];
        if total > 0 {
            self.world.all_gather_varcount_into(
                message,
                &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]),
            );
        }
        Ok(starts
            .iter()
            .zip(counts)
            .map(|(&start, count)| all[start as usize..][..count as usize].to_vec())
            .collect())
    }

    fn abort(&self, cause: &Error) {
        // No caller will get to print it.
        let _ = writeln!(io::stderr(), "moekit: rank {} ends the job: {cause}", self.rank());
        self.world.abort(1)
    }
}

impl<B: Device> Collectives<B> for Mpi {
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<B>],
        received: &[usize],
        inputs: &[Tensor<B>],
        sent: &[usize],
    ) -> Result<()> {
        let parts = check_all_to_all([self.rank(), self.size()], (outputs, received), (inputs, sent))?;
        for ((out, x), parts) in outputs.iter_mut().zip(inputs).zip(parts) {
            let mut bytes = zeros(parts[0].last().map_or(0, |part| part.end))?;
            self.exchange(&mut bytes, &x.to_bytes()?, &parts);
            out.device().clone().write(out.view_mut().into_memory(), 0, &bytes)?;
        }
        Ok(())
    }

    fn all_reduce(&self, values: &mut Tensor<B>) -> Result<()> {
        check_all_reduce(values)?;
        let (own, length) = (values.to_vec::<f32>()?, MAX_MESSAGE_BYTES / size_of::<f32>());
        let mut sums = zeros::<f32>(own.len())?;
        for (own, sums) in own.chunks(length).zip(sums.chunks_mut(length)) {
            self.world.all_reduce_into(own, sums, SystemOperation::sum());
        }
        values.device().clone().write(values.view_mut().into_memory(), 0, bytemuck::cast_slice(&sums))
    }
}

fn zeros<T: bytemuck::Zeroable>(length: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(length).map_err(|()| {
        let message = format!("cannot allocate {} bytes on the host", length * size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, "mpi", message)
    })
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if thread::panicking() {
            // It may have come in the middle of a transfer. The status is that of Rust's own panics.
            self.world.abort(101);
        }
        // Answers each `all_gather` of the ranks that are still at work, until they all leave.
        while self.lengths(LEAVING).iter().any(|&length| length != LEAVING) {}
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Mpi(rank {} of {})", self.rank(), self.size())
    }
}
