//! Expert parallelism: each rank holds some of a layer's experts, and tokens travel to those that they choose.
//!
//! | Feature | Gives |
//! |---|---|
//! | none | [`ParallelLayer`], the contract, and [`SingleRank`] |
//! | `mpi` | `Mpi`, for any back end, through host memory |
//! | `nccl` | `Nccl`, from one GPU's memory to another's; the library is loaded at run time |
//!
//! ```
//! # let path = "../../tests/fixtures/checkpoints/mixtral";
//! use moe_core::{DType, Tensor};
//! use moe_dist::ParallelLayer;
//!
//! let (device, world) = (moe_cpu::Cpu::new(), moe_dist::world()?);
//! let shard = moe_models::Checkpoint::open(path).and_then(|checkpoint| {
//!     checkpoint.load_shard(&device, 0, None, world.share(checkpoint.summary().experts))
//! });
//! let layer = ParallelLayer::new(moe_dist::agree(&*world, shard)?, world.clone())?;
//! let x = Tensor::zeros(&device, DType::F32, &[64, layer.shard().experts().hidden()])?; // this rank's own tokens
//! assert_eq!(layer.forward(&x)?.shape(), x.shape());
//! # Ok::<(), moe_core::Error>(())
//! ```

mod agreement;
mod contract;
mod layer;
mod losses;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod single;
mod transfer;

use std::rc::Rc;

use moe_core::{Backend, Error, ErrorKind, Result};

#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
pub use agreement::{agree, agree_on};
pub use contract::{Collectives, Ranks};
pub use layer::{ParallelLayer, ParallelTape};
pub use losses::pool_losses;
#[cfg(feature = "nccl")]
pub use nccl::Nccl;
pub use single::SingleRank;

/// The ranks that `mpirun` started or, without the feature `mpi`, a [`SingleRank`].
///
/// MPI starts once in a process, so call this once, and give each layer a clone.
/// Without that feature it refuses to be one of several processes, which would each think themselves alone.
pub fn world<B: Backend>() -> Result<Rc<dyn Collectives<B>>> {
    #[cfg(feature = "mpi")]
    return Ok(Rc::new(Mpi::new()?));
    #[cfg(not(feature = "mpi"))]
    {
        // Open MPI sets the first, and MPICH and its kin the second.
        let size = |name| std::env::var(name).ok()?.parse::<usize>().ok();
        match size("OMPI_COMM_WORLD_SIZE").or(size("PMI_SIZE")) {
            Some(size @ 2..) => Err(Error::new(
                ErrorKind::Unavailable,
                OP,
                format!(
                    "this is one of {size} processes, but it has no MPI; build it with the feature `mpi`"
                ),
            )),
            _ => Ok(Rc::new(SingleRank::new())),
        }
    }
}

const OP: &str = "parallel";

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, OP, message)
}
