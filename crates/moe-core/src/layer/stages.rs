//! A layer's forward pass in three calls, so that its experts can lie on several devices.

use super::chain::{run_after, run_before};
use super::{CHECK, Layer, Ownership, RoutedLayer};
use crate::contract::{BiasGradientRequest, Device, Runs, TakeRequest};
use crate::internal::check::{WIDE_FLOATS, is};
use crate::{Backend, DType, Result, Routing, RoutingSpec, Scratch, Tensor, View, convert_into, experts};

/// The experts that a layer's router chose for each token, and their weights. It comes from [`Layer::route`].
#[derive(Debug)]
pub struct ExpertChoices<B: Device> {
    /// Each is -1 or below `experts`, which kernels trust.
    ids: Tensor<B>,
    weights: Tensor<B>,
    experts: usize,
}

impl<B: Device> ExpertChoices<B> {
    /// i32 `[T, K]`. A choice that names no expert, or that a sequence has no room for, is -1.
    pub fn expert_ids(&self) -> View<'_, B> {
        self.ids.view()
    }

    /// f32 `[T, K]`, with every factor that the layer applies.
    pub fn routing_weights(&self) -> View<'_, B> {
        self.weights.view()
    }

    /// A copy on `device`. See [`Tensor::to_device`].
    pub fn to_device<C: Device>(&self, device: &C) -> Result<ExpertChoices<C>> {
        let (ids, weights) = (self.ids.to_device(device)?.protected(), self.weights.to_device(device)?);
        Ok(ExpertChoices { ids, weights, experts: self.experts })
    }
}

impl<B: Backend, O: Ownership<B>> RoutedLayer<'_, B, O> {
    /// See [`Layer::route`].
    pub fn route<'a>(&self, x: impl Into<View<'a, B>>) -> Result<ExpertChoices<B>> {
        let (layer, experts) = (self.layer, self.layer.router().shape()[0]);
        layer.with_even_rows("x", x.into(), |x| {
            let (tokens, spec) = (layer.token_rows("x", x)?.shape()[0], RoutingSpec::new(experts));
            self.check_ids(tokens)?;
            let mut tape = layer.tape_with(tokens, x.dtype(), spec, 0, false)?;
            let is_limited = self.route_into(x, spec, &mut tape)?;
            layer.scale_weights(&mut tape)?;
            let ids = if is_limited { tape.kept_ids } else { tape.top.experts };
            let weights = tape.scaled.map_or(tape.top.weights, |[_, scaled]| scaled);
            Ok(ExpertChoices { ids: ids.protected(), weights, experts })
        })
    }
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// The first of three calls that together are [`forward`](Self::forward): the router alone, on `x` of `[..., H]`.
    ///
    /// ```
    /// # use moe_cpu as moekit;
    /// # use moekit::{Activation, Cpu, DType, Gate, Layer, Tensor};
    /// # let device = Cpu::new();
    /// # let matrix = |value: f32| Tensor::from_slice(&device, &[value], &[1, 1, 1]);
    /// # let router = || Tensor::zeros(&device, DType::F32, &[2, 1]);
    /// let first = Layer::shard(router()?, Gate::softmax(2), matrix(3.0)?, matrix(5.0)?, Activation::Relu, 0)?;
    /// let second = Layer::shard(router()?, Gate::softmax(2), matrix(1.0)?, matrix(7.0)?, Activation::Relu, 1)?;
    ///
    /// let x = Tensor::from_slice(&device, &[2.0f32], &[1, 1])?;
    /// let choices = first.route(&x)?;
    /// let sums = [first.run_experts(&x, &choices)?, second.run_experts(&x, &choices)?];
    /// assert_eq!(first.finish(&x, &sums)?.to_vec::<f32>()?, [22.0]);
    /// # Ok::<(), moekit::Error>(())
    /// ```
    pub fn route<'a>(&self, x: impl Into<View<'a, B>>) -> Result<ExpertChoices<B>> {
        self.with_ids(None).route(x)
    }

    /// Each token's weighted sum of the experts that this layer [holds](Self::held_experts), with their biases and
    /// whatever comes before them. It is `[T, H]`, or `[T, L]` for latent experts, in the dtype of `x`.
    pub fn run_experts<'a>(
        &self,
        x: impl Into<View<'a, B>>,
        choices: &ExpertChoices<B>,
    ) -> Result<Tensor<B>> {
        let (device, own, all) = (self.device(), self.experts(), self.router().shape()[0]);
        self.with_even_rows("x", x.into(), |x| {
            let x = self.token_rows("x", x)?;
            let tokens = x.shape()[0];
            CHECK.that(choices.experts == all, || {
                format!("`choices` are among {} experts, but the layer has {all}", choices.experts)
            })?;
            let shape = [is("tokens", tokens), is("top_k", self.gate.top_k())];
            CHECK.tensor("choices", choices.ids.view().layout(), &[DType::I32], shape)?;
            device.check_memory(CHECK.0, "choices", choices.ids.view().memory())?;
            if own.count() == 0 {
                return Tensor::zeros(device, x.dtype(), &[tokens, own.hidden()]);
            }
            let local = (own.count() < all).then(|| self.local_ids(choices.ids.view())).transpose()?;
            let spec = self
                .spec(tokens)?
                .0
                .capacity
                .into_iter()
                .fold(RoutingSpec::new(own.count()), RoutingSpec::capacity);
            let routing = Routing::new(device, local.as_ref().unwrap_or(&choices.ids), spec)?;
            let mut between = self.matrices_of(tokens, x.dtype())?;
            let input = run_before(&self.transforms.before_experts, &mut between.before_experts, x)?;
            experts(device, input, &own, &choices.weights, &routing)
        })
    }

    /// The block's output, from the `sums` that [`run_experts`](Self::run_experts) gave on each shard. It adds them up,
    /// and then applies the shared expert and whatever follows the routed ones.
    pub fn finish<'a>(&self, x: impl Into<View<'a, B>>, sums: &[Tensor<B>]) -> Result<Tensor<B>> {
        let device = self.device();
        self.refuse_stale()?;
        CHECK.that(!sums.is_empty(), || "`sums` is empty, expected one for each shard".into())?;
        self.with_even_rows("x", x.into(), |x| {
            let (tokens, dtype, width) =
                (self.token_rows("x", x)?.shape()[0], x.dtype(), self.experts().hidden());
            let mut stacked = Tensor::empty(device, DType::F32, &[sums.len(), tokens, width])?;
            for (index, sum) in sums.iter().enumerate() {
                CHECK.tensor(
                    "sums",
                    sum.view().layout(),
                    WIDE_FLOATS,
                    [is("tokens", tokens), is("hidden", width)],
                )?;
                device.check_memory(CHECK.0, "sums", sum.view().memory())?;
                convert_into(device, stacked.view_mut().select(index)?, sum)?;
            }
            let elements = CHECK.extent("the number of elements in each of `sums`", tokens * width)?;
            let (terms, runs) =
                (stacked.view().reshape(&[sums.len(), elements])?, Runs::Even { rows: sums.len(), count: 1 });
            let (mut between, mut out) =
                (self.matrices_of(tokens, dtype)?, Tensor::empty(device, dtype, x.shape())?);
            run_after(
                &self.transforms.after_all,
                &mut between.after_all,
                out.view_mut().flatten_rows()?,
                |mut sum| {
                    run_after(
                        &self.transforms.after_experts,
                        &mut between.after_experts,
                        sum.view_mut(),
                        |out| {
                            device.bias_gradient(BiasGradientRequest::new(
                                out.reshape(&[1, elements])?,
                                terms,
                                runs,
                                false,
                            ))
                        },
                    )?;
                    let Some(shared) = &self.shared else { return Ok(()) };
                    let mut tape = shared.tape_with(tokens, dtype, shared.spec(tokens)?, 0, false)?;
                    let mut scratch = Scratch::allocate(device, &shared.forward_scratch(tokens, dtype)?)?;
                    shared.with_ids(None).run_checked((sum, true), x, &mut tape, &mut scratch, false)
                },
            )?;
            Ok(out)
        })
    }

    /// `ids` among the experts that this shard holds, or -1.
    fn local_ids(&self, ids: View<'_, B>) -> Result<Tensor<B>> {
        let (device, held) = (self.device(), self.held_experts());
        let look_up = |table: Vec<i32>, indices: View<'_, B>| {
            let table = Tensor::from_slice(device, &table, &[1, table.len()])?;
            let mut out = Tensor::empty(device, DType::I32, indices.shape())?;
            device
                .take(TakeRequest { out: out.view_mut(), x: table.view(), indices })
                .map(|()| out.protected())
        };
        // An index of -1 takes a zero, so the first table counts from one.
        let from_one = |id| if held.contains(&id) { (id - held.start + 1) as i32 } else { 0 };
        let counted = look_up((0..self.router().shape()[0]).map(from_one).collect(), ids)?;
        look_up((-1..held.len() as i32).collect(), counted.view())
    }
}
