//! Compiling a layer's kernels ahead of its first call.
//!
//! The real passes are called for every number of tokens, while the device only notes what they would launch. So the
//! list cannot drift from the rules that choose kernels.

use super::{Layer, Ownership, RoutedLayer};
use crate::contract::Rehearsal;
use crate::{Backend, DType, Gradients, Result, Tensor};

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Compiles, in parallel, every kernel that [`forward`](Self::forward) can need for up to `tokens` contiguous tokens
    /// of `dtype`, so that no later call stalls. Layers of one shape and format share their kernels.
    ///
    /// It runs no kernel, but holds the memory of the largest call until it returns. On the CPU it does nothing.
    pub fn precompile(&self, tokens: usize, dtype: DType) -> Result<()> {
        self.rehearse(tokens, dtype, &|| {
            let ([x, mut y], mut workspace) =
                (self.empty_tokens(tokens, dtype)?, self.workspace(tokens, dtype)?);
            self.for_each_shape(tokens, |layer, count, shape| {
                let out = y.view_mut().narrow(0, 0, count)?.reshape(shape)?;
                layer.forward_into(out, x.view().narrow(0, 0, count)?.reshape(shape)?, &mut workspace)
            })
        })
    }

    /// [`precompile`](Self::precompile) for [`forward_taped`](Self::forward_taped) and [`backward`](Self::backward).
    pub fn precompile_training(&self, tokens: usize, dtype: DType) -> Result<()> {
        self.rehearse(tokens, dtype, &|| {
            let ([x, mut y], mut tape) = (self.empty_tokens(tokens, dtype)?, self.tape(tokens, dtype)?);
            let (mut all, mut scratch) =
                (self.empty_gradients(x.view())?, self.training_scratch(tokens, dtype)?);
            self.for_each_shape(tokens, |layer, count, shape| {
                let x = x.view().narrow(0, 0, count)?.reshape(shape)?;
                let mut y = y.view_mut().narrow(0, 0, count)?.reshape(shape)?;
                layer.forward_taped_into(y.view_mut(), x, &mut tape, &mut scratch)?;
                let mut gradients = Gradients::from(&mut all);
                gradients.input =
                    gradients.input.take().map(|all| all.narrow(0, 0, count)?.reshape(shape)).transpose()?;
                self.backward_into(gradients, y.view(), None, x, &tape, &mut scratch)
            })
        })
    }

    fn rehearse(&self, tokens: usize, dtype: DType, calls: &dyn Fn() -> Result<()>) -> Result<()> {
        // Checked here, so that a device which ignores the calls refuses the same arguments.
        self.refuse_shard()?;
        self.refuse_stale()?;
        self.rows(tokens, dtype)?;
        self.device().precompile(Rehearsal(calls))
    }

    fn empty_tokens(&self, tokens: usize, dtype: DType) -> Result<[Tensor<B>; 2]> {
        let empty = || Tensor::empty(self.device(), dtype, &[tokens, self.hidden()]);
        Ok([empty()?, empty()?])
    }

    /// Visits each number of tokens, with each shape of input that is routed in a way of its own.
    fn for_each_shape(
        &self,
        tokens: usize,
        mut visit: impl FnMut(&RoutedLayer<'_, B, O>, usize, &[usize]) -> Result<()>,
    ) -> Result<()> {
        let hidden = self.hidden();
        let ids = self
            .requires_ids
            .then(|| Tensor::empty(self.device(), DType::I32, &[tokens, self.gate.top_k()]))
            .transpose()?;
        for count in 0..=tokens {
            let layer = self.with_ids(ids.as_ref().map(|ids| ids.view().narrow(0, 0, count)).transpose()?);
            visit(&layer, count, &[count, hidden])?;
            // Short sequences may be within their capacity, and then skip the step that enforces it.
            if self.sequence_capacity.is_some() {
                visit(&layer, count, &[count, 1, hidden])?;
            }
        }
        Ok(())
    }
}
