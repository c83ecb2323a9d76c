//! Trains a small MoE layer on a generated task, with and without the balance loss.
//!
//! `cargo run --release --example train`, or on a GPU: `cargo run --release --example train --features cuda -- cuda`.
//!
//! Tokens lie in eight clusters, and each cluster has a linear map of its own to learn.

mod common;

use common::Adam;
use moekit::{Activation, Backend, Cpu, DType, Gate, Layer, Result, RouterLosses, Tensor, convert_into};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const TOKENS: usize = 512;
const HIDDEN: usize = 16;
const WIDTH: usize = 32;
const EXPERTS: usize = 8;
const CLUSTERS: usize = 8;
const STEPS: usize = 300;
const LEARNING_RATE: f32 = 0.01;
const BALANCE_FACTOR: f32 = 0.02;
const Z_FACTOR: f32 = 1e-4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match std::env::args().nth(1).as_deref() {
        None | Some("cpu") => Ok(compare(&Cpu::new())?),
        #[cfg(feature = "cuda")]
        Some("cuda") => Ok(compare(&moekit::Cuda::new(0)?)?),
        Some(other) => Err(format!("this build has no back end `{other}`").into()),
    }
}

fn compare(device: &impl Backend) -> Result<()> {
    for balance in [0.0, BALANCE_FACTOR] {
        println!("{}, balance factor {balance}\n step   error  load of each expert", device.description());
        for (step, Step { error, load }) in train(device, balance)?.iter().enumerate().step_by(STEPS / 6) {
            println!("{step:5}  {error:.4}  {load:?}");
        }
    }
    Ok(())
}

struct Step {
    /// The mean of the squares.
    error: f32,
    load: Vec<usize>,
}

fn train<B: Backend>(device: &B, balance: f32) -> Result<Vec<Step>> {
    let mut task = Task::new();
    let mut weights = |shape: &[usize]| {
        let spread = (shape[shape.len() - 1] as f32).sqrt().recip();
        Tensor::from_slice(device, &task.uniform(shape.iter().product(), spread), shape)
    };
    let (router, gate_up) = (weights(&[EXPERTS, HIDDEN])?, weights(&[EXPERTS, 2 * WIDTH, HIDDEN])?);
    let gate = Gate::softmax(2).renormalize();
    let mut layer =
        Layer::new(router, gate, gate_up, weights(&[EXPERTS, HIDDEN, WIDTH])?, Activation::SwiGlu)?;
    let mut optimisers: Vec<Adam> =
        layer.parameters().map(|(_, view)| Adam::new(device, view)).collect::<Result<_>>()?;

    // The allocating forms make what every step then uses again.
    let mut y = Tensor::zeros(device, DType::F32, &[TOKENS, HIDDEN])?;
    let (_, mut tape) = layer.forward_taped(&y)?;
    let mut gradients = layer.backward(&y, &y, &tape)?;
    let mut scratch = layer.training_scratch(TOKENS, DType::F32)?;
    let mut losses = RouterLosses::new(device, EXPERTS, gate)?;
    let mut grad_logits = Tensor::empty(device, DType::F32, &[TOKENS, EXPERTS])?;

    let mut steps = Vec::new();
    for _ in 0..=STEPS {
        let (x, targets) = task.batch();
        let x = Tensor::from_slice(device, &x, y.shape())?;
        layer.forward_taped_into(&mut y, &x, &mut tape, &mut scratch)?;
        losses.measure(tape.logits(), tape.expert_ids(), None)?;
        losses.gradient_into(&mut grad_logits, tape.logits(), None, balance, Z_FACTOR)?;

        let misses: Vec<f32> = y.to_vec::<f32>()?.iter().zip(targets).map(|(y, target)| y - target).collect();
        let share = (misses.len() as f32).recip();
        let grad_y: Vec<f32> = misses.iter().map(|miss| 2.0 * miss * share).collect();
        let grad_y = Tensor::from_slice(device, &grad_y, y.shape())?;
        layer.backward_into(
            (&mut gradients).into(),
            &grad_y,
            Some(grad_logits.view()),
            &x,
            &tape,
            &mut scratch,
        )?;

        for (((_, parameter), (_, gradient)), adam) in
            layer.parameters_mut().zip(&gradients.parameters).zip(&mut optimisers)
        {
            let updated =
                Tensor::from_slice(device, adam.step(&gradient.to_vec()?, LEARNING_RATE), gradient.shape())?;
            convert_into(device, parameter, &updated)?;
        }
        let error = misses.iter().map(|miss| miss * miss * share).sum();
        steps.push(Step { error, load: tape.routing().statistics()?.load });
    }
    Ok(steps)
}

struct Task {
    random: Xoshiro256PlusPlus,
    centres: Vec<f32>,
    maps: Vec<f32>,
}

impl Task {
    fn new() -> Self {
        let mut task = Self { random: SeedableRng::seed_from_u64(1), centres: Vec::new(), maps: Vec::new() };
        // The centres share an offset, as real tokens do, which makes an untrained router favour a few experts.
        task.centres = task.uniform(CLUSTERS * HIDDEN, 1.0).iter().map(|value| value + 1.0).collect();
        task.maps = task.uniform(CLUSTERS * HIDDEN * HIDDEN, 0.4);
        task
    }

    fn uniform(&mut self, count: usize, spread: f32) -> Vec<f32> {
        (0..count).map(|_| self.random.random_range(-spread..spread)).collect()
    }

    /// Fresh tokens, and what the layer should make of them.
    fn batch(&mut self) -> (Vec<f32>, Vec<f32>) {
        let (mut x, mut targets) = (self.uniform(TOKENS * HIDDEN, 0.5), Vec::new());
        for (token, cluster) in x.chunks_mut(HIDDEN).zip((0..CLUSTERS).cycle()) {
            token
                .iter_mut()
                .zip(&self.centres[cluster * HIDDEN..])
                .for_each(|(value, centre)| *value += centre);
            let map = self.maps.chunks(HIDDEN).skip(cluster * HIDDEN).take(HIDDEN);
            targets.extend(
                map.map(|row| row.iter().zip(&*token).map(|(weight, value)| weight * value).sum::<f32>()),
            );
        }
        (x, targets)
    }
}

#[test]
fn the_error_falls_and_the_balance_loss_evens_the_load() {
    let [plain, balanced] = [0.0, BALANCE_FACTOR].map(|balance| train(&Cpu::new(), balance).unwrap());
    let busiest =
        |steps: &[Step]| *steps[STEPS].load.iter().max().unwrap() as f32 / (2 * TOKENS / EXPERTS) as f32;
    assert!(plain[STEPS].error < plain[0].error / 20.0 && balanced[STEPS].error < balanced[0].error / 20.0);
    assert!(
        busiest(&balanced) < 1.5 && busiest(&plain) > 2.0,
        "{} and {}",
        busiest(&balanced),
        busiest(&plain)
    );
}
