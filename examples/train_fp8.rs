//! Trains one MoE layer in bf16, and again with FP8 activations, from the same weights and on the same batches.
//!
//! `cargo run --release --example train_fp8`, or on a GPU: `cargo run --release --example train_fp8 --features cuda -- cuda`.
//!
//! The targets are another layer's outputs, plus noise that no layer can learn, so the loss has a floor as a language
//! model's does.

mod common;

use common::Adam;
use moekit::{
    Activation, ActivationFormat, Backend, Cpu, DType, Gate, Layer, Result, Tensor, convert, convert_into,
};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const TOKENS: usize = 128;
const HIDDEN: usize = 64;
const WIDTH: usize = 32;
/// The layer that makes the targets has one narrow expert, so that both runs converge in few steps.
const TEACHER_WIDTH: usize = 8;
const EXPERTS: usize = 4;
const STEPS: usize = 400;
/// A loss is reported as the mean of this many steps.
const WINDOW: usize = 50;
/// It falls to zero over the run.
const LEARNING_RATE: f32 = 0.01;
/// The variance of the noise, which is the lowest loss that can be reached.
const FLOOR: f32 = 0.16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match std::env::args().nth(1).as_deref() {
        None | Some("cpu") => Ok(compare(&Cpu::new()).map(drop)?),
        #[cfg(feature = "cuda")]
        Some("cuda") => Ok(compare(&moekit::Cuda::new(0)?).map(drop)?),
        Some(other) => Err(format!("this build has no back end `{other}`").into()),
    }
}

/// Returns the last loss of each run.
fn compare(device: &impl Backend) -> Result<[f32; 2]> {
    let (plain, fp8) = (train(device, ActivationFormat::Float)?, train(device, ActivationFormat::Fp8)?);
    println!(
        "{}, with a floor of {FLOOR}\n  steps    bf16     fp8\n      0  {:.4}  {:.4}",
        device.description(),
        plain[0],
        fp8[0]
    );
    let mut last = [0.0; 2];
    for start in (0..STEPS).step_by(WINDOW) {
        last = [&plain, &fp8].map(|losses| losses[start..][..WINDOW].iter().sum::<f32>() / WINDOW as f32);
        println!(
            "{start:3}-{:3}  {:.4}  {:.4}  {:+.2}%",
            start + WINDOW - 1,
            last[0],
            last[1],
            100.0 * (last[1] / last[0] - 1.0)
        );
    }
    Ok(last)
}

/// Returns each step's loss: the mean of the squared errors.
fn train<B: Backend>(device: &B, format: ActivationFormat) -> Result<Vec<f32>> {
    let mut random = Random(SeedableRng::seed_from_u64(1));
    let teacher = random.layer(device, DType::F32, [1, TEACHER_WIDTH])?;
    let mut layer = random.layer(device, DType::BF16, [EXPERTS, WIDTH])?.with_activation_format(format)?;
    let mut optimisers: Vec<Adam> =
        layer.parameters().map(|(_, view)| Adam::new(device, view)).collect::<Result<_>>()?;

    let mut losses = Vec::new();
    for step in 0..STEPS {
        let x = random.tensor(device, DType::BF16, &[TOKENS, HIDDEN], 1.0)?;
        let signal = floats(&teacher.forward(&x)?)?;
        let (y, tape) = layer.forward_taped(&x)?;
        let targets = signal.iter().map(|signal| signal + random.uniform(FLOOR.sqrt()));
        let misses: Vec<f32> = floats(&y)?.iter().zip(targets).map(|(y, target)| y - target).collect();
        let share = (misses.len() as f32).recip();
        losses.push(misses.iter().map(|miss| miss * miss * share).sum());

        let grad_y = Vec::from_iter(misses.iter().map(|miss| 2.0 * miss * share));
        let grad_y = convert(device, &Tensor::from_slice(device, &grad_y, y.shape())?, DType::BF16)?;
        let gradients = layer.backward(&grad_y, &x, &tape)?;
        let rate = LEARNING_RATE * (1.0 - step as f32 / STEPS as f32);
        for (((_, parameter), (_, gradient)), adam) in
            layer.parameters_mut().zip(&gradients.parameters).zip(&mut optimisers)
        {
            let updated = Tensor::from_slice(device, adam.step(&floats(gradient)?, rate), gradient.shape())?;
            convert_into(device, parameter, &updated)?;
        }
        // With FP8 activations, the next pass would be refused without this.
        layer.refresh_fp8_copies()?;
    }
    Ok(losses)
}

fn floats<B: Backend>(tensor: &Tensor<B>) -> Result<Vec<f32>> {
    convert(tensor.device(), tensor, DType::F32)?.to_vec()
}

struct Random(Xoshiro256PlusPlus);

impl Random {
    /// A value with this standard `deviation`.
    fn uniform(&mut self, deviation: f32) -> f32 {
        (self.0.random::<f32>() - 0.5) * 12f32.sqrt() * deviation
    }

    fn tensor<B: Backend>(
        &mut self,
        device: &B,
        dtype: DType,
        shape: &[usize],
        deviation: f32,
    ) -> Result<Tensor<B>> {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_| self.uniform(deviation)));
        convert(device, &Tensor::from_slice(device, &values, shape)?, dtype)
    }

    fn layer<B: Backend>(
        &mut self,
        device: &B,
        dtype: DType,
        [experts, width]: [usize; 2],
    ) -> Result<Layer<B>> {
        let mut weights = |shape: &[usize]| {
            self.tensor(device, dtype, shape, (shape[shape.len() - 1] as f32).sqrt().recip())
        };
        let (router, gate_up) = (weights(&[experts, HIDDEN])?, weights(&[experts, 2 * width, HIDDEN])?);
        Layer::new(
            router,
            Gate::softmax(experts.min(2)).renormalize(),
            gate_up,
            weights(&[experts, HIDDEN, width])?,
            Activation::SwiGlu,
        )
    }
}

#[test]
fn fp8_ends_within_a_percent_of_bf16() {
    // Runs drift apart by chance too, so this takes the kernels that give the same bits on every processor.
    let [plain, fp8] =
        compare(&Cpu::with_instructions(moekit::cpu::InstructionSet::Portable).unwrap()).unwrap();
    // An untrained layer's loss is over three times the floor.
    assert!(FLOOR < plain && plain < 1.1 * FLOOR, "{plain}");
    assert!(fp8 != plain && (fp8 / plain - 1.0).abs() < 0.01, "{fp8} and {plain}");
}
