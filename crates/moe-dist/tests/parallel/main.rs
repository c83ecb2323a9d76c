//! The parallel layer against a single process, on each transport.

mod compare;
mod layers;
#[cfg(feature = "mpi")]
mod over_mpi;
#[cfg(all(feature = "nccl", unix))]
mod over_nccl;
mod refusals;
mod results;
#[cfg(unix)]
mod sockets;

use std::rc::Rc;

use moe_core::Backend;
use moe_cpu::Cpu;
use moe_dist::{Collectives, SingleRank};

/// What one rank of any transport must pass.
fn every_check<B: Backend>(device: &B, world: Rc<dyn Collectives<B>>) {
    let ranks = &*world;
    results::transfers(device, ranks);
    results::random_layers(device, world.clone(), &results::CASES);
    results::checkpoints(device, world.clone(), &layers::all_fixtures());
    if ranks.size() > 1 {
        refusals::ranks_that_disagree(device, world.clone());
        refusals::a_rank_that_fails(device, world.clone());
    }
}

/// The arguments with which this program runs the current test again, as a rank.
fn this_test() -> [String; 4] {
    ["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"].map(String::from)
}

#[test]
fn one_rank() {
    every_check(&Cpu::new(), Rc::new(SingleRank::new()));
}

#[test]
#[cfg(not(feature = "mpi"))]
fn without_mpi_the_world_is_one_rank_or_an_error() {
    const SIZE: &str = "OMPI_COMM_WORLD_SIZE";
    let world = moe_dist::world::<Cpu>().map(|world| world.size());
    if std::env::var_os(SIZE).is_some() {
        return assert!(world.unwrap_err().to_string().contains("build it with the feature `mpi`"));
    }
    assert_eq!(world.unwrap(), 1);
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    assert!(again.args(this_test()).env(SIZE, "2").output().unwrap().status.success());
}

#[test]
#[cfg(unix)]
fn three_ranks_as_threads() {
    std::thread::scope(|scope| {
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..3).map(|_| sockets::pair()).unzip();
        for (rank, stream) in theirs.into_iter().enumerate() {
            let ranks = sockets::Sockets { stream, rank, size: 3 };
            scope.spawn(move || every_check(&Cpu::new(), Rc::new(ranks)));
        }
        sockets::relay(ours);
    });
}
