//! Two processes on one GPU. They meet through sockets, so the machine needs no MPI.
//!
//! Most of the time goes to compiling kernels and to taking turns on the card, so the checks are tests of their own.

use std::env;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::rc::Rc;

use moe_core::DType;
use moe_cuda::Cuda;
use moe_dist::Nccl;

use crate::{refusals, results, sockets, this_test};

const RANK: &str = "MOEKIT_TEST_RANK";

/// Runs the current test again as each rank, and there `work`.
fn job(work: impl FnOnce(&Cuda, Rc<Nccl>)) {
    if let Ok(rank) = env::var(RANK) {
        let stream = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let device = Cuda::new(0).unwrap();
        let ranks =
            Nccl::new(&device, sockets::Sockets { stream, rank: rank.parse().unwrap(), size: 2 }).unwrap();
        return work(&device, Rc::new(ranks));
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

fn random_layers(dtype: DType) {
    let cases: Vec<_> = results::CASES.into_iter().filter(|case| case.dtype == dtype).collect();
    job(|device, ranks| results::random_layers(device, ranks, &cases));
}

fn checkpoint(name: &str) {
    job(|device, ranks| results::checkpoints(device, ranks, &[name.into()]));
}

macro_rules! tests {
    ($($name:ident: $body:expr,)*) => {$(
        #[test]
        #[ignore = "needs a GPU and NCCL"]
        fn $name() {
            $body
        }
    )*};
}

tests! {
    transfers_and_failures: job(|device, ranks| {
        results::transfers(device, &*ranks);
        refusals::ranks_that_disagree(device, ranks.clone());
        refusals::a_rank_that_fails(device, ranks);
    }),
    layers_in_f32: random_layers(DType::F32),
    layers_in_bf16: random_layers(DType::BF16),
    groups_and_a_selection_bias: checkpoint("checkpoints/deepseek_v3"),
    biases: checkpoint("checkpoints/gpt_oss"),
    weighted_inputs: checkpoint("checkpoints/llama4_text"),
    a_gated_shared_expert: checkpoint("checkpoints/qwen2_moe"),
    a_sequence_capacity: checkpoint("checkpoints/switch_transformers"),
    packed_experts: checkpoint("quantized/mxfp4"),
}
