//! A layer with quantised activations, and the FP8 copies of its dense weights.

use super::{CHECK, Layer, Ownership};
use crate::contract::Device;
use crate::quant::quantize_weights::empty_fp8;
use crate::{ActivationFormat, Backend, Packed, Packing, Result, Tensor, Weights, quantize_weights_into};

/// The codes and the scales of a dense projection, and those of its transpose.
#[derive(Debug)]
pub(super) struct Fp8Copy<B: Device>([[Tensor<B>; 2]; 2]);

impl<B: Device> Fp8Copy<B> {
    /// Room for the copy of `weights`, if they are dense.
    fn empty(device: &B, weights: Weights<'_, B>) -> Result<Option<Self>> {
        let Some(dense) = weights.dense() else { return Ok(None) };
        let [experts, outputs, inputs] = Weights::Dense(dense).stored_shape();
        let copy = empty_fp8(device, [experts, outputs, inputs])?;
        Ok(Some(Self([copy, empty_fp8(device, [experts, inputs, outputs])?])))
    }

    pub fn packed(&self) -> [Packed<'_, B>; 2] {
        self.0.each_ref().map(|[codes, scales]| {
            Packed::new(Packing::Fp8, codes, scales).expect("`empty_fp8` gave them their shapes")
        })
    }
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Quantises the experts' rows before each product: see [`ActivationFormat`]. The router and any latent
    /// projections stay as they are.
    ///
    /// For FP8, [repacked](Layer::repacked) weights go back to their own layout, and stay in it until they are repacked
    /// again with float activations. Dense weights become the masters of
    /// training: the layer adds an FP8 copy of them and of their transpose, which must be
    /// [refreshed](Self::refresh_fp8_copies) after each change.
    ///
    /// A shared expert follows if its quantised weights suit `format`, or for FP8 if they are dense and so are routed
    /// ones. Otherwise its activations stay floats.
    pub fn with_activation_format(mut self, format: ActivationFormat) -> Result<Self> {
        (self.format, self.copies, self.is_stale) = (format, [None, None], false);
        self.check_formats(format, true)?;
        format.check_device(self.device())?;
        if format == ActivationFormat::Fp8 {
            (self.gate_up, self.down) =
                (O::for_fp8(self.gate_up, "gate_up")?, O::for_fp8(self.down, "down")?);
            let device = self.device();
            self.copies = [
                Fp8Copy::empty(device, O::weights(&self.gate_up))?,
                Fp8Copy::empty(device, O::weights(&self.down))?,
            ];
            self.refresh_own_copies()?;
        }
        let shared = self.shared.take().map(|shared| self.as_shared_expert(*shared)).transpose()?;
        Ok(Self { shared, ..self })
    }

    /// The format of [`with_activation_format`](Self::with_activation_format).
    pub fn activation_format(&self) -> ActivationFormat {
        self.format
    }

    /// Quantises the dense weights into their FP8 copies again. It allocates nothing and never waits, so a graph can
    /// record it. A layer without such copies does nothing.
    ///
    /// After [`parameters_mut`](Layer::parameters_mut), a layer with copies refuses to run until this is called. A
    /// graph's replays are not checked, so a graph that changes the weights must record this too.
    pub fn refresh_fp8_copies(&mut self) -> Result<()> {
        self.device().clone().batch(|| {
            self.shared.as_deref_mut().map_or(Ok(()), Self::refresh_own_copies)?;
            self.refresh_own_copies()
        })
    }

    fn refresh_own_copies(&mut self) -> Result<()> {
        for (weights, copy) in [&self.gate_up, &self.down].into_iter().zip(&mut self.copies) {
            let (Some(weights), Some(Fp8Copy(planes))) = (O::weights(weights).dense(), copy) else {
                continue;
            };
            let [out, transposed] = planes.each_mut().map(|planes| planes.each_mut().map(Tensor::view_mut));
            quantize_weights_into(&self.device, out, Some(transposed), weights)?;
        }
        self.is_stale = false;
        Ok(())
    }

    /// `shared` in the format that it takes beside this layer's routed experts.
    pub(super) fn as_shared_expert(&self, shared: Self) -> Result<Box<Self>> {
        // A checkpoint that quantises only its routed experts means the shared one to stay precise.
        let follows = shared.check_formats(self.format, self.has_fp8_copies()).is_ok();
        shared
            .with_activation_format(if follows { self.format } else { ActivationFormat::Float })
            .map(Box::new)
    }

    pub(super) fn has_fp8_copies(&self) -> bool {
        self.copies.iter().any(Option::is_some)
    }

    pub(super) fn refuse_stale(&self) -> Result<()> {
        self.branches()
            .filter(|branch| branch.is_stale)
            .try_for_each(|stale| stale.experts().refuse_stale(CHECK))
    }

    /// Refuses weights that rows in `format` cannot be multiplied by, in any layout.
    fn check_formats(&self, format: ActivationFormat, copies_dense: bool) -> Result<()> {
        [("gate_up", O::weights(&self.gate_up)), ("down", O::weights(&self.down))].into_iter().try_for_each(
            |(name, weights)| match format {
                ActivationFormat::Float => Ok(()),
                ActivationFormat::Fp8 if copies_dense && weights.dense().is_some() => Ok(()),
                ActivationFormat::Fp8 => weights.check_fp8_format(CHECK, name),
                ActivationFormat::Int8 => weights.check_for_int8(CHECK, name),
            },
        )
    }
}
