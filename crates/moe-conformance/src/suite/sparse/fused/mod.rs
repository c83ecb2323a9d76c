//! Fused attention. The name of each of its tests contains `fused_attention`.

mod expected;
mod known;
mod refusals;
mod scenes;

use moe_core::internal::scratch_buffers;
use moe_core::{DType, Scratch};
use moe_sparse::{Attention, Format, Pattern, SparseBackend};
use ndarray::ArrayD;

use crate::suite::placed::{Placed, Placement, poison, run_twice};
use crate::suite::{Outcome, Suite};
use expected::Problem;
use scenes::Fused;

pub(super) fn add_all<B: SparseBackend>(suite: &mut Suite, device: &B) {
    suite.add_case(device, Fused::check);
    suite.add_scenarios(device, "fused_attention_known", known::all());
    suite.add_scenarios(device, "fused_attention_refusals", refusals::all());
}

impl Fused {
    fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let (problem, dtype, placements) = (Problem::new(self), self.kernel.dtype, self.placements);
        let attention = self.attention(device, &problem.lines)?;
        let inputs = problem.poisoned_inputs();
        let placed = inputs.iter().zip(placements).map(|(own, at)| Placed::input(device, dtype, own, at));
        let placed = placed.collect::<Outcome<Vec<_>>>()?;
        let [queries, keys, values, gradient] = [0, 1, 2, 3].map(|index| placed[index].view());
        let soil =
            |scratch: &mut Scratch<B>| scratch_buffers(scratch).try_for_each(|own| poison(device, own));

        let (shape, mut scratch) = (gradient.shape(), attention.scratch(queries, keys, values)?);
        let outputs = [(dtype, shape, placements[4]), (DType::F32, &shape[..3], Placement::Packed)];
        let saved = run_twice(device, outputs, |[out, log_sum_exp]| {
            soil(&mut scratch)?;
            attention.fused_into(out, log_sum_exp, queries, keys, values, &mut scratch)
        })?;

        let out = Placed::input(device, dtype, &saved[0], placements[4])?;
        let log_sum_exp = Placed::input(device, DType::F32, &saved[1], Placement::Packed)?;
        let (out, log_sum_exp) = (out.view(), log_sum_exp.view());
        let mut scratch = attention.training_scratch(queries, keys, values)?;
        let outputs = [0, 1, 2].map(|index| (dtype, inputs[index].shape(), placements[5 + index]));
        let gradients: [ArrayD<f64>; 3] = run_twice(device, outputs, |all| {
            soil(&mut scratch)?;
            attention.fused_backward_into(
                all,
                gradient,
                queries,
                keys,
                values,
                out,
                log_sum_exp,
                &mut scratch,
            )
        })?;
        problem.check(saved, gradients)
    }

    fn attention<B: SparseBackend>(&self, device: &B, lines: &[Vec<usize>]) -> Outcome<Attention<B>> {
        let (format, [rows, columns]) = (self.kernel.format, self.tokens());
        let shape = &[self.layouts(), rows, columns][usize::from(format == Format::Csr)..];
        let mut offsets = vec![0];
        lines.iter().for_each(|line| offsets.push(offsets[offsets.len() - 1] + line.len()));
        let attention = Attention::new(&Pattern::new(device, format, shape, &offsets, &lines.concat())?);
        let attention = self.scene.scale.into_iter().fold(attention, Attention::scale);
        Ok(if self.scene.causal { attention.causal() } else { attention })
    }
}
