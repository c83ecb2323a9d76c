//! Jobs that Open MPI's `mpirun` starts on this machine. Each test runs again as each of its ranks.

use std::env;
use std::process::Command;
use std::rc::Rc;

use moe_core::{Error, ErrorKind, Result, Tensor};
use moe_cpu::Cpu;
use moe_dist::{Collectives, Mpi, ParallelLayer, Ranks};

use crate::layers::Case;
use crate::{every_check, this_test};

/// The status of an `mpirun` that has waited in vain.
const TIMED_OUT: i32 = 110;

/// Whether the job succeeded, and all that it wrote. In a rank, it runs `work` and returns nothing.
fn job(ranks: usize, work: impl FnOnce(Mpi)) -> Option<(bool, String)> {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        work(Mpi::new().unwrap());
        return None;
    }
    let mut command = Command::new("mpirun");
    command.args("--allow-run-as-root --oversubscribe --bind-to none --timeout 120".split(' '));
    command.args("--mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1".split(' '));
    command.args(["-n", &ranks.to_string()]).arg(env::current_exe().unwrap()).args(this_test());
    let output = command.env("RAYON_NUM_THREADS", "1").output().expect("mpirun must be installed");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_ne!(output.status.code(), Some(TIMED_OUT), "{text}");
    Some((output.status.success(), text))
}

fn matches_one_process(size: usize) {
    let work = |mpi: Mpi| {
        assert_eq!((mpi.size(), mpi.local_rank()), (size, mpi.rank()));
        assert_eq!(Mpi::new().unwrap_err().kind(), ErrorKind::Unavailable);
        every_check(&Cpu::new(), Rc::new(mpi));
    };
    if let Some((succeeded, text)) = job(size, work) {
        assert!(succeeded && text.contains(&format!("passed on {size} ranks: quantized/mxfp4")), "{text}");
    }
}

#[test]
fn two_ranks() {
    matches_one_process(2);
}

#[test]
fn three_ranks() {
    matches_one_process(3);
}

#[test]
fn four_ranks() {
    matches_one_process(4);
}

/// After one good pass, rank 1 does `instead` of the second. The others print how theirs ends.
fn second_pass(world: Rc<dyn Collectives<Cpu>>, instead: impl FnOnce()) {
    let ranks = &*world;
    let device = Cpu::new();
    let layer = ParallelLayer::new(Case::PLAIN.layer(&device, ranks.share(7)), world.clone()).unwrap();
    let x = Case::PLAIN.random(&device, &[5, 24], 1.0, 9);
    layer.forward(&x).unwrap();
    if ranks.rank() == 1 { instead() } else { println!("{:?}", layer.forward(&x)) }
}

#[test]
fn a_rank_that_leaves_fails_the_calls_of_the_others() {
    if let Some((succeeded, text)) = job(3, |mpi| second_pass(Rc::new(mpi), || {})) {
        assert!(succeeded && text.matches("rank 1 has left the job").count() == 2, "{text}");
    }
}

#[test]
fn a_rank_that_panics_ends_the_job() {
    if let Some((succeeded, text)) = job(3, |mpi| second_pass(Rc::new(mpi), || panic!("on purpose"))) {
        assert!(!succeeded && text.contains("on purpose"), "{text}");
    }
}

#[test]
fn a_rank_that_dies_ends_the_job() {
    if let Some((succeeded, text)) = job(3, |mpi| second_pass(Rc::new(mpi), || std::process::exit(7))) {
        assert!(!succeeded && text.contains("Exit code:    7"), "{text}");
    }
}

/// Rank 1 fails in each exchange, while the others wait in it.
struct Broken(Mpi);

impl Ranks for Broken {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0.all_gather(message)
    }

    fn abort(&self, cause: &Error) {
        self.0.abort(cause);
    }
}

impl Collectives<Cpu> for Broken {
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<Cpu>],
        received: &[usize],
        inputs: &[Tensor<Cpu>],
        sent: &[usize],
    ) -> Result<()> {
        match self.rank() {
            1 => Err(Error::new(ErrorKind::Device, "network", "it is down")),
            _ => self.0.all_to_all(outputs, received, inputs, sent),
        }
    }

    fn all_reduce(&self, values: &mut Tensor<Cpu>) -> Result<()> {
        self.0.all_reduce(values)
    }
}

#[test]
fn a_transfer_that_fails_ends_the_job() {
    if let Some((succeeded, text)) = job(3, |mpi| second_pass(Rc::new(Broken(mpi)), || {})) {
        assert!(!succeeded && text.contains("rank 1 ends the job: network: it is down"), "{text}");
    }
}
