//! What goes wrong on one rank is an error on all of them.

use std::rc::Rc;

use moe_core::{
    Activation, Backend, DType, Error, ErrorKind, Gate, Gradients, Layer, NormPlace, Result, Tensor,
};
use moe_cpu::Cpu;
use moe_dist::{Collectives, ParallelLayer, SingleRank, agree, agree_on};

use crate::layers::{Case, checkpoint};

#[track_caller]
fn fails<T>(result: Result<T>, words: &str) {
    let message = result.map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message}");
}

pub fn ranks_that_disagree<B: Backend>(device: &B, world: Rc<dyn Collectives<B>>) {
    let ranks = &*world;
    let is_odd_one = ranks.rank() == 1;
    let others = [
        (Case { hidden: 32, ..Case::PLAIN }, "the hidden size: rank 0 has 24, but rank 1 has 32"),
        (Case { experts: 8, ..Case::PLAIN }, "the number of experts: rank 0 has 7, but rank 1 has 8"),
        (Case { top_k: 2, ..Case::PLAIN }, "the gate"),
        (Case { dtype: DType::BF16, ..Case::PLAIN }, "the experts' format"),
        (Case { has_extras: true, ..Case::PLAIN }, "the experts' biases: rank 0 has none"),
        (Case { weighs_inputs: true, ..Case::PLAIN }, "what the routing weights scale"),
        (Case { capacity_factor: Some(1.0), ..Case::PLAIN }, "the capacity factor"),
        (Case { seed: 1, ..Case::PLAIN }, "the router's weights"),
    ];
    for (other, words) in others {
        let case = if is_odd_one { other } else { Case::PLAIN };
        let layer = ParallelLayer::new(case.layer(device, ranks.share(case.experts)), world.clone());
        fails(layer, &format!("the ranks disagree on {words}"));
    }
    for held in [0..7, 0..0, 0..1] {
        fails(
            ParallelLayer::new(Case::PLAIN.layer(device, held), world.clone()),
            "expected each of 7 once, in order",
        );
    }
    let shard = Case::PLAIN.layer(device, ranks.share(7));
    let normed = shard.with_norm(NormPlace::Output, Tensor::zeros(device, DType::F32, &[24]).unwrap(), 0.1);
    fails(ParallelLayer::new(normed.unwrap(), world.clone()), "which expert parallelism does not take");
    fails(agree_on(ranks, "the input", is_odd_one), "the input: rank 0 has false, but rank 1 has true");
}

pub fn a_rank_that_fails<B: Backend>(device: &B, world: Rc<dyn Collectives<B>>) {
    let ranks = &*world;
    let is_odd_one = ranks.rank() == 1;
    let loaded = if is_odd_one { Err(Error::new(ErrorKind::File, "load", "no file")) } else { Ok(()) };
    let error = agree(ranks, loaded).unwrap_err();
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::File, "parallel: rank 1 failed: load: no file")
    );

    let [layer, other] = [0, 1].map(|seed| {
        ParallelLayer::new(Case { seed, ..Case::PLAIN }.layer(device, ranks.share(7)), world.clone()).unwrap()
    });
    let x = Case::PLAIN.random(device, &[5, 24], 1.0, 9);
    let [narrow, half] = [(DType::F32, 23), (DType::BF16, 24)]
        .map(|(dtype, hidden)| Tensor::zeros(device, dtype, &[5, hidden]).unwrap());
    let [narrow, half] = [&narrow, &half].map(|wrong| if is_odd_one { wrong } else { &x });
    let (y, tape) = layer.forward_taped(&x).unwrap();
    let (later, foreign) = (layer.forward_taped(&x).unwrap().1, other.forward_taped(&x).unwrap().1);

    fails(layer.forward(narrow), "rank 1 failed: layer: `x` has shape [5, 23]");
    fails(layer.forward(half), "the dtype of `x`: rank 0 has f32, but rank 1 has bf16");
    fails(if is_odd_one { &other } else { &layer }.forward(&x), "disagree on the layer");
    fails(layer.backward(&x, narrow, &tape), "rank 1 failed: layer: `x` has shape [5, 23]");
    fails(layer.backward(narrow, &x, &tape), "rank 1 failed: layer: `gradient` has shape [5, 23]");
    fails(
        layer.backward(&x, &x, if is_odd_one { &later } else { &tape }),
        "rank 1 has that of forward pass 2",
    );
    fails(layer.backward(&x, &x, &foreign), "`tape` is of another layer");
    let call = if is_odd_one { layer.backward(&x, &x, &tape).map(drop) } else { layer.forward(&x).map(drop) };
    fails(call, "the call: rank 0 has a forward pass, but rank 1 has a backward pass");
    let mut dx = Tensor::zeros(device, DType::F32, &[5, 24]).unwrap();
    let wanted = if is_odd_one { Gradients::new().input(&mut dx) } else { Gradients::new() };
    fails(
        layer.backward_into(wanted, &x, None, &x, &tape),
        "`gradients`: rank 0 has [], but rank 1 has [Input]",
    );
    assert!(dx.to_bytes().unwrap().iter().all(|&byte| byte == 0));

    // The ranks are still in step.
    assert_eq!(layer.forward(&x).unwrap().to_bytes().unwrap(), y.to_bytes().unwrap());
}

#[test]
fn a_shard_is_checked_and_does_not_run_by_itself() {
    let (device, case) = (Cpu::new(), Case::PLAIN);
    let x = case.random(&device, &[5, 24], 1.0, 9);
    let (shard, tape) = (case.layer(&device, 2..4), case.layer(&device, 0..7).forward_taped(&x).unwrap().1);
    fails(shard.forward(&x), "this shard holds the experts 2..4 of 7");
    fails(shard.backward(&x, &x, &tape), "this shard holds the experts 2..4 of 7");
    fails(checkpoint("checkpoints/mixtral").load_shard(&device, 0, None, 6..9), "`experts` is 6..9");

    let ones = |top_k, first_expert| {
        let zeros = |shape: &[usize]| Tensor::zeros(&device, DType::F32, shape).unwrap();
        let [gate_up, down] = [(); 2].map(|()| zeros(&[256, 1, 1]));
        Layer::shard(zeros(&[256, 1]), Gate::softmax(top_k), gate_up, down, Activation::Relu, first_expert)
    };
    fails(ones(1, usize::MAX), "`down` has 256 experts, but `router` has 256");
    fails(ParallelLayer::new(ones(256, 0).unwrap(), Rc::new(SingleRank::new())), "above the limit of 255");
}

#[test]
fn a_transfer_is_checked() {
    let zeros = |dtype, shape: &[usize]| [Tensor::zeros(&Cpu::new(), dtype, shape).unwrap()];
    let (ranks, x) = (SingleRank::new(), zeros(DType::F32, &[2, 3]));
    fails(ranks.all_to_all(&mut zeros(DType::F32, &[2, 3]), &[1], &x, &[2]), "that agree on rank 0");
    fails(ranks.all_to_all(&mut zeros(DType::F32, &[1, 3]), &[2], &x, &[2]), "`received` counts 2 rows");
    fails(ranks.all_to_all(&mut zeros(DType::I32, &[2, 3]), &[2], &x, &[2]), "with other rows");
    fails(ranks.all_to_all(&mut [], &[2], &x, &[2]), "0 `outputs` for 1 `inputs`");
    fails(ranks.all_reduce(&mut zeros(DType::I32, &[2])[0]), "expected f32");
}
