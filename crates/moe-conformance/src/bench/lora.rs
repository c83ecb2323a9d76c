//! A training step of frozen experts, with low-rank adapters or without. The routing is fixed.

use moe_core::{
    Adapter, Backend, DType, Experts, ExpertsPass, Gradients, Layer, LoraPass, Parameter, Result, Routing,
    RoutingSpec, Scratch, Tensor,
};
use moe_cpu::reference;
use ndarray::{Array2, Axis};

use super::data::{download_rows, random_ids, sample};
use super::layer::{LayerWork, expert_bytes};
use super::verify::{download_expert, download_ids, plan_of_one, worst_row_error};
use super::{Prepared, random_tensor};

const RANK: usize = 16;
const FACTORS: [Parameter; 4] =
    [Parameter::GateUpLoraA, Parameter::GateUpLoraB, Parameter::DownLoraA, Parameter::DownLoraB];

struct Inputs<B: Backend> {
    layer: Layer<B>,
    x: Tensor<B>,
    ids: Tensor<B>,
    weights: Tensor<B>,
    routing: Routing<B>,
    gradient: Tensor<B>,
    /// In the order of [`FACTORS`], or none.
    factors: Vec<Tensor<B>>,
}

struct Outputs<B: Backend> {
    y: Tensor<B>,
    saved: [Tensor<B>; 2],
    grad_x: Tensor<B>,
    grad_weights: Tensor<B>,
    grad_factors: Vec<Tensor<B>>,
    scratch: Scratch<B>,
}

/// Both passes, with the gradients of the tokens, of the routing weights and of any adapters.
pub(super) fn prepare<B: Backend>(
    device: &B,
    work: LayerWork,
    has_lora: bool,
    dtype: DType,
) -> Result<Prepared> {
    let (shape, rank) = (work.shape, if has_lora { RANK } else { 0 });
    let (tokens, hidden, width, experts) = (shape.tokens, shape.hidden, shape.width, shape.experts);
    let sizes = [[rank, hidden], [2 * width, rank], [rank, width], [hidden, rank]];
    let factors = (5..)
        .zip(sizes)
        .filter(|_| has_lora)
        .map(|(seed, [rows, columns])| random_tensor(device, dtype, &[experts, rows, columns], 0.05, seed));
    let ids = Tensor::from_slice(device, &random_ids(tokens, shape.top_k, experts), &[tokens, shape.top_k])?;
    let inputs = Inputs {
        layer: work.layers(device, dtype)?(0)?,
        x: random_tensor(device, dtype, &[tokens, hidden], 1.0, 0)?,
        weights: random_tensor(device, DType::F32, ids.shape(), 0.3, 9)?,
        routing: Routing::new(device, &ids, RoutingSpec::new(experts))?,
        ids,
        gradient: random_tensor(device, dtype, &[tokens, hidden], 1.0, 4)?,
        factors: factors.collect::<Result<_>>()?,
    };
    let like = |tensor: &Tensor<B>| Tensor::empty(device, tensor.dtype(), tensor.shape());
    let (rows, frozen) = (inputs.routing.rows(), inputs.layer.experts());
    let mut outputs = Outputs {
        y: like(&inputs.x)?,
        saved: [
            Tensor::empty(device, dtype, &[rows, 2 * width])?,
            Tensor::empty(device, dtype, &[rows, rank])?,
        ],
        grad_x: like(&inputs.x)?,
        grad_weights: like(&inputs.weights)?,
        grad_factors: inputs.factors.iter().map(like).collect::<Result<_>>()?,
        scratch: match inputs.adapted(&frozen)? {
            Some(pass) => Scratch::for_lora_training(&pass)?,
            None => Scratch::for_training(device, &frozen, rows, dtype)?,
        },
    };
    inputs.step(&mut outputs)?;
    inputs.verify(&outputs, work.checked_tokens())?;

    let adapter_weights: usize = sizes.iter().map(|[rows, columns]| rows * columns).sum();
    let flops = 2.0 * shape.flops() + 6.0 * rows as f64 * adapter_weights as f64;
    let others = (3 * experts * adapter_weights + 5 * tokens * hidden) * dtype.size();
    let bytes = 2 * experts * expert_bytes(&inputs.layer) + others;
    let kept_bytes = Some(rows * (2 * width + rank) * dtype.size());
    Ok(Prepared { kept_bytes, ..Prepared::new(move || inputs.step(&mut outputs), flops, bytes as f64) })
}

impl<B: Backend> Inputs<B> {
    fn pass<'a>(&'a self, frozen: &'a Experts<'a, B>) -> Result<ExpertsPass<'a, B>> {
        ExpertsPass::new(self.layer.device(), &self.x, frozen, &self.weights, &self.routing)
    }

    fn adapted<'a>(&'a self, frozen: &'a Experts<'a, B>) -> Result<Option<LoraPass<'a, B>>> {
        let [first_a, first_b, second_a, second_b] = self.factors.as_slice() else { return Ok(None) };
        let (first, second) = (Adapter::new(first_a, first_b), Adapter::new(second_a, second_b));
        self.pass(frozen)?.with_lora(Some(first), Some(second)).map(Some)
    }

    fn step(&self, outputs: &mut Outputs<B>) -> Result<()> {
        let (Outputs { y, saved, grad_x, grad_weights, grad_factors, scratch }, frozen) =
            (outputs, self.layer.experts());
        let wanted = FACTORS.into_iter().zip(grad_factors).fold(
            Gradients::new().input(grad_x).routing_weights(grad_weights),
            |wanted, (parameter, out)| wanted.parameter(parameter, out),
        );
        let Some(pass) = self.adapted(&frozen)? else {
            let pass = self.pass(&frozen)?;
            pass.forward_into(y, &mut saved[0], scratch)?;
            return pass.backward_into(wanted, &self.gradient, &saved[0], scratch);
        };
        pass.forward_into(y, saved.each_mut().map(Tensor::view_mut), scratch)?;
        pass.backward_into(wanted, &self.gradient, saved.each_ref().map(Tensor::view), scratch)
    }

    /// Checks the result and the gradient of up to `count` tokens, one expert at a time.
    fn verify(&self, outputs: &Outputs<B>, count: usize) -> Result<()> {
        let (device, frozen, tokens) =
            (self.layer.device(), self.layer.experts(), sample(count, self.x.shape()[0]));
        let rows = |matrix: &Tensor<B>| download_rows(device, matrix.view(), &tokens);
        let (x, weights, gradient) = (rows(&self.x)?, rows(&self.weights)?, rows(&self.gradient)?);
        let ids = download_ids(device, self.ids.view())?.select(Axis(0), &tokens);
        let (mut y, mut grad_x) = (Array2::zeros(x.dim()), Array2::zeros(x.dim()));
        for expert in (0..frozen.count()).filter(|&expert| ids.iter().any(|&id| id == expert as i64)) {
            let own = |weights| download_expert(device, weights, expert);
            let mut merged = [own(frozen.gate_up())?, own(frozen.down())?];
            for (weights, factors) in merged.iter_mut().zip(self.factors.chunks(2)) {
                let (a, b) = (own((&factors[0]).into())?, own((&factors[1]).into())?);
                *weights = reference::Adapter::new(a.view(), b.view()).merged(weights.view())?;
            }
            let mlp = reference::Experts::new(merged[0].view(), merged[1].view(), frozen.activation());
            let plan = plan_of_one(&ids, expert)?;
            let saved = mlp.pre_activation(x.view(), &plan)?;
            y += &mlp.forward(x.view(), weights.view(), &plan)?;
            grad_x += &mlp.backward(gradient.view(), saved.view(), x.view(), weights.view(), &plan)?.x;
        }
        worst_row_error(&rows(&outputs.y)?, &y, self.x.dtype())?;
        worst_row_error(&rows(&outputs.grad_x)?, &grad_x, self.x.dtype()).map(drop)
    }
}
