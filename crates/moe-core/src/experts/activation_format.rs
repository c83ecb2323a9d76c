//! Experts with quantised activations, and the FP8 copies that dense weights need for FP8 ones.

use super::CHECK;
use super::multiplier::Projection;
use crate::contract::Device;
use crate::internal::check::{Check, is};
use crate::internal::format_name;
use crate::{ActivationFormat, Experts, Packed, Packing, Parameter, Result, Weights};

/// The projections, in the order of [`Experts::copies`].
const PROJECTIONS: [Parameter; 2] = [Parameter::GateUp, Parameter::Down];

impl<'a, B: Device> Experts<'a, B> {
    /// Quantises the rows before each product: see [`ActivationFormat`].
    ///
    /// For FP8, each projection is FP8 or MXFP4 and not [repacked](crate::OwnedWeights::repacked), or is dense and
    /// already has its [FP8 copy](Self::with_fp8_copy). For int8, each is in any quantised format but FP8. The backward
    /// pass through quantised weights stays in the tokens' dtype.
    pub fn with_activation_format(self, format: ActivationFormat) -> Result<Self> {
        if format == ActivationFormat::Fp8 {
            let projections = PROJECTIONS.into_iter().zip([self.gate_up, self.down]);
            for (parameter, weights) in projections.filter(|&(own, _)| self.held_copy(own).is_none()) {
                let name = parameter.name();
                CHECK.that(weights.dense().is_none(), || {
                    format!(
                        "`{name}` is {}, so FP8 activations need a copy of it; call `with_fp8_copy` first",
                        format_name(weights)
                    )
                })?;
                weights.check_for_fp8(CHECK, name)?;
            }
        } else if format == ActivationFormat::Int8 {
            self.gate_up.check_for_int8(CHECK, "gate_up")?;
            self.down.check_for_int8(CHECK, "down")?;
        }
        Ok(Self { format, ..self })
    }

    /// Gives the dense `projection`, [`Parameter::GateUp`] or [`Parameter::Down`], the copies that FP8 activations are
    /// multiplied by: `copy` in the forward pass, and `transposed` for the gradient of the input. The gradient of the
    /// weights is still that of the dense ones.
    ///
    /// Both come from [`quantize_weights_into`](crate::quantize_weights_into). Call that again whenever the dense
    /// weights change: unlike a [`Layer`](crate::Layer), borrowed experts cannot tell that a copy is stale.
    pub fn with_fp8_copy(
        mut self,
        projection: Parameter,
        copy: Packed<'a, B>,
        transposed: Packed<'a, B>,
    ) -> Result<Self> {
        let index = PROJECTIONS
            .iter()
            .position(|&own| own == projection)
            .ok_or_else(|| CHECK.error(format!("`projection` is {projection:?}, expected GateUp or Down")))?;
        let weights = [self.gate_up, self.down][index];
        CHECK.that(weights.dense().is_some(), || {
            format!(
                "`{}` is {}, but only dense weights have an FP8 copy",
                projection.name(),
                format_name(weights)
            )
        })?;
        let [experts, outputs, inputs] = weights.stored_shape();
        let [experts, outputs, inputs] =
            [is("experts", experts), is("outputs", outputs), is("inputs", inputs)];
        for (name, packed, shape) in [
            ("copy", copy, [experts, outputs, inputs]),
            ("transposed", transposed, [experts, inputs, outputs]),
        ] {
            CHECK.that(packed.packing() == Packing::Fp8, || {
                format!("`{name}` is {}, expected fp8", packed.packing())
            })?;
            Weights::Packed(packed).check_for_fp8(CHECK, name)?;
            Weights::Packed(packed).shape(CHECK, name, shape)?;
        }
        self.copies[index] = Some([copy, transposed]);
        Ok(self)
    }

    /// The format of [`with_activation_format`](Self::with_activation_format).
    pub fn activation_format(&self) -> ActivationFormat {
        self.format
    }

    /// The copy of `projection` and its transpose, if it has [them](Self::with_fp8_copy). A layer does not lend stale ones.
    pub fn fp8_copy(&self, projection: Parameter) -> Option<[Packed<'a, B>; 2]> {
        self.held_copy(projection).filter(|_| !self.is_stale)
    }

    fn held_copy(&self, projection: Parameter) -> Option<[Packed<'a, B>; 2]> {
        PROJECTIONS.into_iter().zip(self.copies).find_map(|(own, copy)| copy.filter(|_| own == projection))
    }

    /// A layer's experts with what it has already checked.
    pub(crate) fn in_mode(
        self,
        format: ActivationFormat,
        copies: [Option<[Packed<'a, B>; 2]>; 2],
        is_stale: bool,
    ) -> Self {
        Self { format, copies, is_stale, ..self }
    }

    pub(crate) fn refuse_stale(&self, check: Check) -> Result<()> {
        check.that(!self.is_stale, || {
            "the FP8 copy of the weights is stale, since `parameters_mut` was called; call `refresh_fp8_copies`".into()
        })
    }

    /// Those of `projection`, if the products use them.
    fn used_copy(&self, projection: Parameter) -> Option<[Packed<'a, B>; 2]> {
        self.held_copy(projection).filter(|_| self.format == ActivationFormat::Fp8)
    }

    /// Whether the backward pass has a product in FP8.
    pub(super) fn trains_in_fp8(&self) -> bool {
        PROJECTIONS.into_iter().any(|projection| self.used_copy(projection).is_some())
    }

    /// These experts with the weights that the forward pass multiplies by.
    pub(super) fn for_forward(&self) -> Self {
        let used = |projection, own| self.used_copy(projection).map_or(own, |[copy, _]| copy.into());
        let (gate_up, down) = (used(Parameter::GateUp, self.gate_up), used(Parameter::Down, self.down));
        Self { gate_up, down, copies: [None; 2], ..*self }
    }

    /// What carries a gradient back through the first projection, and through the second.
    pub(super) fn transposed(&self) -> Result<[Projection<'a, B>; 2]> {
        let transposed = |projection, own: Weights<'a, B>| match self.used_copy(projection) {
            Some([_, transposed]) => Ok((transposed.into(), ActivationFormat::Fp8)),
            None => own.transpose().map(|weights| (weights, ActivationFormat::Float)),
        };
        Ok([transposed(Parameter::GateUp, self.gate_up)?, transposed(Parameter::Down, self.down)?])
    }
}
