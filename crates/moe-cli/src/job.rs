//! What `moekit run` was asked to do. All of it is checked before any device is opened.

use std::ops::Range;
use std::path::Path;

use moe_conformance::internal::LayerShape;
use moekit::models::LoadOptions;
use moekit::models::internal::{Downloads, quantize_weights};
use moekit::{ActivationFormat, Backend, DType, Layer, Packing, Weights, convert};

use crate::Result;
use crate::input::Tokens;
use crate::model::Model;
use crate::options::RunOptions;
use crate::output::OutputFile;

const BUILT_IN: LayerShape = LayerShape::GRANITE;

pub struct Job {
    /// The model and the layer's number, or none for the built-in layer.
    layer: Option<(Model, usize)>,
    pub tokens: Tokens,
    pub dtype: Option<DType>,
    quantize: Option<Packing>,
    dequantize: bool,
    activations: ActivationFormat,
    pub output: Option<OutputFile>,
}

impl Job {
    /// `output` is `--output`, on the one process that writes it.
    pub fn check(options: &RunOptions, output: Option<&Path>) -> Result<Self> {
        // What can fail quickly goes before a download.
        let output_file = output.map(OutputFile::new).transpose()?;
        let random = Tokens::Random { count: options.tokens.unwrap_or(BUILT_IN.tokens) };
        let tokens = options.input.as_deref().map_or(Ok(random), Tokens::open)?;
        let dtype = options.dtype.map(DType::from);
        if dtype == Some(DType::F16) {
            tokens.check_range_of_f16()?;
        }
        let RunOptions { quantize, dequantize, .. } = *options;
        let activations = options.activations.into();
        let Some(name) = &options.model else {
            tokens.check_hidden_size(BUILT_IN.hidden)?;
            return Ok(Self {
                layer: None,
                tokens,
                dtype,
                quantize,
                dequantize,
                activations,
                output: output_file,
            });
        };

        let model = Model::open(name, Downloads::All)?;
        if let Some(path) = output
            && model.owns(path)?
        {
            return Err(
                format!("cannot write --output {}: it is part of the checkpoint", path.display()).into()
            );
        }
        let summary = model.checkpoint.summary();
        tokens.check_hidden_size(summary.hidden)?;
        // The program has no token ids to give to a layer that routes by them.
        let first = summary.moe_layers.iter().find(|layer| !summary.token_id_layers.contains(layer));
        let layer = options.layer.or(first.or(summary.moe_layers.first()).copied()).unwrap_or(0);
        if summary.token_id_layers.contains(&layer) {
            let other = first.map(|other| format!("; try `--layer {other}`")).unwrap_or_default();
            return Err(
                format!("layer {layer} routes by token id, which only the library can run{other}").into()
            );
        }
        let parts = model.checkpoint.parts(layer)?;
        // Without `--dtype`, the tokens take the router's.
        let f16 = DType::F16.to_string();
        if dtype.is_none() && parts.iter().any(|part| part.name == "router" && part.format == f16) {
            tokens.check_range_of_f16()?;
        }
        Ok(Self {
            layer: Some((model, layer)),
            tokens,
            dtype,
            quantize,
            dequantize,
            activations,
            output: output_file,
        })
    }

    pub fn is_built_in(&self) -> bool {
        self.layer.is_none()
    }

    /// What the report calls the layer.
    pub fn name(&self) -> String {
        match &self.layer {
            Some((model, layer)) => {
                format!("{} ({}), layer {layer}", model.name(), model.checkpoint.summary().model_type)
            }
            None => "built-in, of Granite's shape, with seeded weights".into(),
        }
    }

    /// `share` gets the number of experts, and returns those that this process holds.
    pub fn load_layer<B: Backend>(
        &self,
        device: &B,
        share: impl FnOnce(usize) -> Range<usize>,
    ) -> Result<Layer<B>> {
        let layer = match &self.layer {
            Some((Model { checkpoint, .. }, layer)) => {
                let options =
                    LoadOptions::new().dtype(self.dtype).experts(share(checkpoint.summary().experts));
                let options = match self.quantize {
                    Some(packing) => options.quantize(packing),
                    None if self.dequantize => options.dequantize(),
                    None => options,
                };
                checkpoint.load_with(device, *layer, &options)?
            }
            None => {
                let dense = BUILT_IN.random_layer(device, self.dtype.unwrap_or(DType::BF16), 0)?;
                match self.quantize {
                    Some(packing) => quantized(&dense, packing)?,
                    None => dense,
                }
            }
        };
        Ok(layer.with_activation_format(self.activations)?.repacked()?)
    }
}

/// The built-in `layer`, which has only a router and dense experts, with those quantised.
fn quantized<B: Backend>(layer: &Layer<B>, packing: Packing) -> moekit::Result<Layer<B>> {
    let (device, experts) = (layer.device(), layer.experts());
    let [gate_up, down] = [experts.gate_up(), experts.down()].map(|weights| {
        let Weights::Dense(values) = weights else { unreachable!("the built-in layer is dense") };
        quantize_weights(device, values, packing)
    });
    let router = convert(device, layer.router(), layer.dtype())?;
    Layer::new(router, layer.gate(), gate_up?, down?, experts.activation())
}
