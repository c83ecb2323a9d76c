//! Transfers, random layers and checkpoints.

use std::rc::Rc;

use moe_core::{ActivationFormat, Backend, DType, Tensor};
use moe_dist::{Collectives, ParallelLayer, Ranks};
use moe_models::internal::TensorFile;

use crate::compare::Pair;
use crate::layers::{Case, checkpoint, fixture};

/// Shown only with `--nocapture` or after a failure.
fn note(ranks: &dyn Ranks, name: &str) {
    if ranks.rank() == 0 {
        println!("passed on {} ranks: {name}", ranks.size());
    }
}

/// Rank `a` sends `(2a + b + 1) % 3` rows to rank `b`, so some get none, and parts start at odd addresses.
pub fn transfers<B: Backend>(device: &B, ranks: &dyn Collectives<B>) {
    let (own, all) = (ranks.rank(), 0..ranks.size());
    let rows = |from: usize, to: usize| (2 * from + to + 1) % 3;
    let bytes =
        |from: usize, to: usize| (0..rows(from, to) * 3).map(move |index| (64 * from + 8 * to + index) as u8);
    let sent: Vec<_> = all.clone().map(|to| rows(own, to)).collect();
    let received: Vec<_> = all.clone().map(|from| rows(from, own)).collect();
    let x: Vec<_> = all.clone().flat_map(|to| bytes(own, to)).collect();
    let inputs = [Tensor::from_slice(device, &x, &[x.len() / 3, 3]).unwrap()];
    let mut outputs = [Tensor::zeros(device, DType::U8, &[received.iter().sum(), 3]).unwrap()];
    ranks.all_to_all(&mut outputs, &received, &inputs, &sent).unwrap();
    assert_eq!(
        outputs[0].to_bytes().unwrap(),
        all.clone().flat_map(|from| bytes(from, own)).collect::<Vec<_>>()
    );

    let mut values = Tensor::from_slice(device, &[1.0, own as f32], &[2]).unwrap();
    ranks.all_reduce(&mut values).unwrap();
    assert_eq!(values.to_vec::<f32>().unwrap(), [ranks.size() as f32, all.sum::<usize>() as f32]);
    note(ranks, "transfers");
}

const ALL_ON_RANK_0: Case = Case { experts: 13, skew: 30.0, ..Case::PLAIN };
pub const CASES: [Case; 9] = [
    Case::PLAIN,
    Case { has_extras: true, skew: 1.5, ..Case::PLAIN },
    ALL_ON_RANK_0,
    Case { has_extras: true, experts: 3, top_k: 2, ..Case::PLAIN },
    Case { has_extras: true, weighs_inputs: true, ..Case::PLAIN },
    Case { capacity_factor: Some(0.9), skew: 1.0, ..Case::PLAIN },
    Case { capacity_factor: Some(0.0), ..Case::PLAIN },
    // Ranks get more tokens than they have rows.
    Case {
        activations: ActivationFormat::Fp8,
        capacity_factor: Some(0.2),
        has_extras: true,
        dtype: DType::BF16,
        ..Case::PLAIN
    },
    Case {
        dtype: DType::BF16,
        hidden: 128,
        experts: 18,
        top_k: 4,
        skew: 1.0,
        has_extras: true,
        ..Case::PLAIN
    },
];

pub fn random_layers<B: Backend>(device: &B, world: Rc<dyn Collectives<B>>, cases: &[Case]) {
    let ranks = &*world;
    for case in cases {
        let (name, shard) = (format!("{case:?}"), case.layer(device, ranks.share(case.experts)));
        let parallel = ParallelLayer::new(shard, world.clone()).unwrap();
        let pair = Pair { name, whole: case.layer(device, 0..case.experts), parallel, ranks };
        let on_last_rank = if ranks.rank() + 1 == ranks.size() { 0..9 } else { 0..0 };
        for (tokens, own) in [(601, ranks.share(601)), (9, on_last_rank), (1, ranks.share(1)), (0, 0..0)] {
            let [x, dy] = [9, 10].map(|seed| case.random(device, &[tokens, case.hidden], 1.0, seed));
            let received = pair.check(&x, &dy, own);
            if case.skew == ALL_ON_RANK_0.skew {
                assert_eq!(received, if ranks.rank() == 0 { tokens } else { 0 });
            }
        }
        note(ranks, &pair.name);
    }
}

/// Each rank takes whole sequences, as Switch needs.
pub fn checkpoints<B: Backend>(device: &B, world: Rc<dyn Collectives<B>>, names: &[String]) {
    let ranks = &*world;
    for name in names {
        let checkpoint = checkpoint(name);
        let (layer, experts) = (checkpoint.summary().moe_layers[0], checkpoint.summary().experts);
        let io = TensorFile::open(fixture(name).join("io.safetensors")).unwrap();
        let [x, dy] = ["x", "dy"].map(|name| io.load(device, name, DType::F32).unwrap());
        // In the second split, all ranks but the last have no expert.
        let on_last_rank = 0..if ranks.rank() + 1 == ranks.size() { experts } else { 0 };
        for held in [ranks.share(experts), on_last_rank] {
            let shard = checkpoint.load_shard(device, layer, None, held.clone()).unwrap();
            assert_eq!(shard.experts().count(), held.len());
            let (whole, parallel) =
                (checkpoint.load(device, layer, None), ParallelLayer::new(shard, world.clone()));
            let pair = Pair { name: name.clone(), whole: whole.unwrap(), parallel: parallel.unwrap(), ranks };
            pair.check(&x, &dy, ranks.share(x.shape()[0]));
        }
        note(ranks, name);
    }
}
