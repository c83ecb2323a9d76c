//! A job of one process.

use moe_core::{Backend, Error, Result, Tensor, convert_into};

use crate::transfer::{check_all_reduce, check_all_to_all};
use crate::{Collectives, Ranks};

/// One rank, which needs no library. It holds every expert, and sends its tokens to itself.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SingleRank;

impl SingleRank {
    /// The only rank.
    pub fn new() -> Self {
        Self
    }
}

impl Ranks for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec()])
    }

    /// No one is waiting.
    fn abort(&self, _: &Error) {}
}

impl<B: Backend> Collectives<B> for SingleRank {
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<B>],
        received: &[usize],
        inputs: &[Tensor<B>],
        sent: &[usize],
    ) -> Result<()> {
        check_all_to_all([0, 1], (outputs, received), (inputs, sent))?;
        outputs.iter_mut().zip(inputs).try_for_each(|(out, x)| convert_into(x.device(), out, x))
    }

    fn all_reduce(&self, values: &mut Tensor<B>) -> Result<()> {
        check_all_reduce(values)
    }
}
