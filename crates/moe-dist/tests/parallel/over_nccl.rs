//! Two processes on one GPU. They meet through sockets, so the machine needs no MPI.

use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::{env, thread};

use moe_cuda::Cuda;
use moe_dist::{Nccl, SingleRank};

use crate::{every_check, results, sockets, this_test};

const RANK: &str = "MOEKIT_TEST_RANK";
/// One with each thing that a family can add.
const FIXTURES: [&str; 6] = [
    "checkpoints/deepseek_v3",
    "checkpoints/gpt_oss",
    "checkpoints/llama4_text",
    "checkpoints/qwen2_moe",
    "checkpoints/switch_transformers",
    "quantized/mxfp4",
];

/// Its threads also fill the kernel cache, much sooner than the next test would.
#[test]
#[ignore = "needs a GPU"]
fn one_rank_on_a_gpu() {
    let device = || Cuda::new(0).unwrap();
    thread::scope(|scope| {
        for case in results::CASES {
            scope.spawn(move || results::random_layers(&device(), &SingleRank::new(), &[case]));
        }
        for name in FIXTURES {
            scope.spawn(move || results::checkpoints(&device(), &SingleRank::new(), &[name.into()]));
        }
    });
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn two_ranks_share_a_gpu() {
    if let Ok(rank) = env::var(RANK) {
        let stream = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let device = Cuda::new(0).unwrap();
        let ranks =
            Nccl::new(&device, sockets::Sockets { stream, rank: rank.parse().unwrap(), size: 2 }).unwrap();
        return every_check(&device, &ranks, &FIXTURES.map(String::from));
    }
    let start = |rank: usize| {
        let (ours, theirs) = sockets::pair();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(this_test()).stdin(OwnedFd::from(theirs)).env(RANK, rank.to_string());
        // NCCL refuses two ranks on one card unless it takes them for two machines.
        command
            .env("NCCL_HOSTID", format!("moekit-{rank}"))
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1");
        (ours, command.spawn().unwrap())
    };
    let (streams, children): (Vec<_>, Vec<_>) = (0..2).map(start).unzip();
    sockets::relay(streams);
    let statuses: Vec<_> = children.into_iter().map(|mut child| child.wait().unwrap()).collect();
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}
