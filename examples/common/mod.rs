//! What the training examples share.

use moekit::{Backend, DType, Result, View, convert};

/// The optimiser is the caller's. This one keeps its copy of a parameter on the host.
pub struct Adam {
    values: Vec<f32>,
    moments: Vec<[f32; 2]>,
    steps: i32,
}

impl Adam {
    pub fn new<B: Backend>(device: &B, parameter: View<'_, B>) -> Result<Self> {
        let values = convert(device, parameter, DType::F32)?.to_vec()?;
        Ok(Self { moments: vec![[0.0; 2]; values.len()], values, steps: 0 })
    }

    pub fn step(&mut self, gradient: &[f32], learning_rate: f32) -> &[f32] {
        self.steps += 1;
        let [mean_correction, square_correction] = [0.9f32, 0.99].map(|decay| 1.0 - decay.powi(self.steps));
        for ((value, [mean, square]), derivative) in
            self.values.iter_mut().zip(&mut self.moments).zip(gradient)
        {
            *mean += 0.1 * (derivative - *mean);
            *square += 0.01 * (derivative * derivative - *square);
            *value -=
                learning_rate * (*mean / mean_correction) / ((*square / square_correction).sqrt() + 1e-8);
        }
        &self.values
    }
}
