//! The losses that train a router.

use crate::contract::{Device, LossesBackwardRequest, LossesRequest, Score, ScoredTokens};
use crate::internal::check::{Check, INDICES, WIDE_FLOATS, any, is};
use crate::{Backend, DType, Gate, Result, Scratch, Tensor, View, ViewMut};

const CHECK: Check = Check("router_losses");

/// The balance loss and the z-loss of `N` tokens, with the totals behind them. It stays on the device.
///
/// The balance loss is `E * sum over e of f[e] * P[e]`, where `f[e]` is the times that `e` was chosen over `N`, and
/// `P[e]` its mean probability. Perfect balance gives `K`. The z-loss is the mean of `logsumexp(logits)^2`.
/// With no tokens, both are zero.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, DType, Gate, RouterLosses, Tensor};
///
/// let device = Cpu::new();
/// let (logits, ids) = (Tensor::zeros(&device, DType::F32, &[2, 2])?, Tensor::from_slice(&device, &[0, 1], &[2, 1])?);
/// let mut losses = RouterLosses::new(&device, 2, Gate::softmax(1))?;
/// losses.measure(&logits, &ids, None)?;
/// assert_eq!(losses.balance_loss().to_vec::<f32>(&device)?, [1.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct RouterLosses<B: Device> {
    score: Score,
    losses: Tensor<B>,
    // The layouts are those of `LossesRequest`.
    counts: Tensor<B>,
    sums: Tensor<B>,
    scratch: Scratch<B>,
}

impl<B: Backend> RouterLosses<B> {
    /// The losses of no tokens. Probabilities are the softmax over all experts or, if `gate` has other scores, those
    /// divided by their sum.
    pub fn new(device: &B, experts: usize, gate: Gate) -> Result<Self> {
        gate.validate(CHECK, CHECK.extent("`experts`", experts)?)?;
        Ok(Self {
            score: gate.0.score,
            losses: Tensor::zeros(device, DType::F32, &[2])?,
            counts: Tensor::zeros(device, DType::I64, &[experts + 1])?,
            sums: Tensor::zeros(device, DType::F32, &[experts + 1])?,
            scratch: Scratch::allocate(device, &[device.losses_scratch(experts)?])?,
        })
    }

    /// Starts again with these tokens: `logits`, `[T, E]`, and their choices `ids`, i32, u32 or i64 `[T, K]`.
    ///
    /// `mask` is u8 `[T]`, and zero for padding. An id outside `0..E` is not counted.
    pub fn measure<'l, 'i>(
        &mut self,
        logits: impl Into<View<'l, B>>,
        ids: impl Into<View<'i, B>>,
        mask: Option<View<'_, B>>,
    ) -> Result<()> {
        self.count(logits.into(), ids.into().signed_ids(), mask, false)
    }

    /// Like [`measure`](Self::measure), but keeps the tokens so far. transformers pools a model's layers this way.
    pub fn pool<'l, 'i>(
        &mut self,
        logits: impl Into<View<'l, B>>,
        ids: impl Into<View<'i, B>>,
        mask: Option<View<'_, B>>,
    ) -> Result<()> {
        self.count(logits.into(), ids.into().signed_ids(), mask, true)
    }

    /// The gradient of `balance * balance loss + z * z-loss` for `logits` that were measured or pooled with `mask`,
    /// in their shape and dtype. The balance loss has its gradient through the probabilities alone.
    pub fn gradient<'l>(
        &self,
        logits: impl Into<View<'l, B>>,
        mask: Option<View<'_, B>>,
        balance: f32,
        z: f32,
    ) -> Result<Tensor<B>> {
        let logits = self.check_tokens(logits.into(), mask)?.logits;
        let mut out = Tensor::empty(self.losses.device(), logits.dtype(), logits.shape())?;
        self.gradient_into(&mut out, logits, mask, balance, z)?;
        Ok(out)
    }

    /// [`gradient`](Self::gradient) into `out`.
    pub fn gradient_into<'o, 'l>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        logits: impl Into<View<'l, B>>,
        mask: Option<View<'_, B>>,
        balance: f32,
        z: f32,
    ) -> Result<()> {
        let (out, tokens) = (out.into(), self.check_tokens(logits.into(), mask)?);
        let shape = [is("tokens", tokens.logits.shape()[0]), is("experts", self.experts())];
        CHECK.tensor("out", out.layout(), WIDE_FLOATS, shape)?;
        CHECK.that(balance.is_finite() && z.is_finite(), || {
            format!("`balance` is {balance} and `z` is {z}, expected finite factors")
        })?;
        let request =
            LossesBackwardRequest { out, tokens, counts: self.counts.view(), factors: [balance, z] };
        self.losses.device().losses_backward(request)
    }

    fn count(
        &mut self,
        logits: View<'_, B>,
        ids: View<'_, B>,
        mask: Option<View<'_, B>>,
        add: bool,
    ) -> Result<()> {
        let (device, tokens) = (self.losses.device().clone(), self.check_tokens(logits, mask)?);
        CHECK.tensor("ids", ids.layout(), INDICES, [is("tokens", logits.shape()[0]), any("top_k")])?;
        CHECK.extent("the number of pairs", ids.layout().element_count())?;
        let layouts = device.losses_scratch(self.experts())?;
        device.losses(LossesRequest {
            losses: self.losses.view_mut(),
            counts: self.counts.view_mut(),
            sums: self.sums.view_mut(),
            add,
            tokens,
            ids,
            scratch: self.scratch.views(&device, CHECK.0, layouts)?,
        })
    }

    fn check_tokens<'a>(
        &self,
        logits: View<'a, B>,
        mask: Option<View<'a, B>>,
    ) -> Result<ScoredTokens<'a, B>> {
        let [tokens, _] = CHECK.tensor(
            "logits",
            logits.layout(),
            WIDE_FLOATS,
            [any("tokens"), is("experts", self.experts())],
        )?;
        if let Some(mask) = mask {
            CHECK.tensor("mask", mask.layout(), &[DType::U8], [is("tokens", tokens)])?;
        }
        Ok(ScoredTokens { logits, mask, score: self.score })
    }
}

impl<B: Device> RouterLosses<B> {
    /// f32 `[1]`: the balance loss.
    pub fn balance_loss(&self) -> View<'_, B> {
        part(&self.losses, 0, 1)
    }

    /// f32 `[1]`: the z-loss.
    pub fn z_loss(&self) -> View<'_, B> {
        part(&self.losses, 1, 1)
    }

    /// i64 `[E]`: the times that each expert was chosen.
    pub fn counts(&self) -> View<'_, B> {
        part(&self.counts, 0, self.experts())
    }

    /// f32 `[E]`: the sum of each expert's probabilities.
    pub fn probability_sums(&self) -> View<'_, B> {
        part(&self.sums, 0, self.experts())
    }

    /// i64 `[1]`: `N`, the tokens that were not masked.
    pub fn tokens(&self) -> View<'_, B> {
        part(&self.counts, self.experts(), 1)
    }

    fn experts(&self) -> usize {
        self.counts.shape()[0] - 1
    }
}

fn part<B: Device>(vector: &Tensor<B>, start: usize, length: usize) -> View<'_, B> {
    vector.view().narrow(0, start, length).expect("`new` made it this long")
}

/// Lets `change` rewrite the counts and the sums on the host, and takes the losses again.
pub fn change_totals<B: Backend>(
    losses: &mut RouterLosses<B>,
    change: impl FnOnce(&mut [i64], &mut [f32]) -> Result<()>,
) -> Result<()> {
    let (device, experts) = (losses.losses.device().clone(), losses.experts());
    let (mut counts, mut sums) = (losses.counts.to_vec()?, losses.sums.to_vec()?);
    change(&mut counts, &mut sums)?;
    device.write(losses.counts.view_mut().into_memory(), 0, bytemuck::cast_slice(&counts))?;
    device.write(losses.sums.view_mut().into_memory(), 0, bytemuck::cast_slice(&sums))?;
    let logits = Tensor::empty(&device, DType::F32, &[0, experts])?;
    losses.pool(&logits, &Tensor::empty(&device, DType::I32, &[0, 1])?, None)
}
