//! What a transport implements. Every rank makes the same calls, in the same order.

use std::ops::Range;

use moe_core::contract::Device;
use moe_core::{Error, Result, Tensor};

/// The processes of a job, and short messages between their hosts.
pub trait Ranks {
    /// This process's number, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's `message`, in the order of the ranks. Lengths may differ.
    ///
    /// If a rank has left the job, this must fail on the others rather than wait for it.
    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Ends the job, because a transfer failed halfway and other ranks may be waiting in it. It need not return.
    fn abort(&self, cause: &Error);

    /// This rank's part of `0..count`. Parts are consecutive, and differ in length by one at most.
    fn share(&self, count: usize) -> Range<usize> {
        let start = |rank: usize| rank * (count / self.size()) + rank.min(count % self.size());
        start(self.rank())..start(self.rank() + 1)
    }
}

/// Transfers between the devices of the ranks. Each is ordered with the device's other work.
///
/// Ranks must agree on dtypes and sizes beforehand. Call [`agree`](crate::agree) before a transfer of your own, or it
/// may wait for a rank that has left. If a transfer fails, call [`Ranks::abort`].
pub trait Collectives<B: Device>: Ranks {
    /// Sends the first `sent[0]` rows of each of `inputs` to rank 0, the next `sent[1]` to rank 1, and so on.
    /// Each of `outputs` gets, in the same way, `received[r]` rows of its input from rank `r`.
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<B>],
        received: &[usize],
        inputs: &[Tensor<B>],
        sent: &[usize],
    ) -> Result<()>;

    /// Replaces f32 `values` by their sums over the ranks.
    fn all_reduce(&self, values: &mut Tensor<B>) -> Result<()>;
}
