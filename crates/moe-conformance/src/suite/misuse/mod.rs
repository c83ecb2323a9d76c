//! Every op, with each of its arguments spoiled in turn.
//!
//! A wrong dtype, rank or extent, or sizes other than those of the op's metadata, must be refused, with the outputs
//! untouched. Garbage values and repeated elements must be taken, with nothing written around the outputs.

mod dense;
mod layer;
mod sparse;

use moe_core::internal::ElementType;
use moe_core::{Backend, DType, ErrorKind, Result, View, ViewMut};
use moe_sparse::SparseBackend;
use ndarray::ArrayD;

use super::data::{FLOATS, WIDE_FLOATS};
use super::placed::{Placed, Placement, into_array};
use super::{Outcome, Scenario, setting};
use crate::random::Random;

const ANY: &[DType] = ElementType::ALL;
const FLOAT: &[DType] = &FLOATS;
const WIDE: &[DType] = &WIDE_FLOATS;
const INDEX: &[DType] = &[DType::I32, DType::I64];
const INTEGER: &[DType] = &[DType::I32, DType::I16, DType::I64];
const F32: &[DType] = &[DType::F32];
const I32: &[DType] = &[DType::I32];
const U8: &[DType] = &[DType::U8];

/// The axes that are fixed by something other than the op's tensors: a routing, a gate, a layer or a pattern.
const OF_METADATA: &str = "TKEWRMNZ";
const ROUNDS: u64 = 2;

/// The dtypes that an argument may have, of which a right call uses the first, and a letter for each axis.
///
/// A capital's extent is tied to another argument's or to the metadata. Any extent will do for a small letter.
type Argument = (&'static [DType], &'static str);

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("routing", |device| rounds(device, dense::routing)),
        ("integers", |device| rounds(device, dense::integers)),
        ("permute", |device| rounds(device, dense::permute)),
        ("matmul", |device| rounds(device, dense::matmul)),
        ("experts", |device| rounds(device, layer::experts)),
        ("layer", |device| rounds(device, layer::layer)),
    ]
}

pub fn sparse_ops<B: SparseBackend>() -> Vec<Scenario<B>> {
    vec![
        ("sparse", |device| rounds(device, sparse::ops)),
        ("sparse_attention", |device| rounds(device, sparse::attention)),
    ]
}

fn rounds<B: Backend>(device: &B, ops: fn(&mut Trial<'_, B>) -> Outcome) -> Outcome {
    let seed = u64::from(setting("MOEKIT_SEED", 0)?);
    (0..ROUNDS).try_for_each(|round| ops(&mut Trial::new(device, seed * ROUNDS + round)))
}

/// Random sizes, and the calls that are tried with them.
struct Trial<'a, B> {
    device: &'a B,
    random: Random,
    /// For each letter of the alphabet.
    sizes: [usize; 26],
}

type Call<'c, B> = dyn FnMut(Vec<ViewMut<'_, B>>, Vec<View<'_, B>>) -> Result<()> + 'c;

#[derive(Clone, Debug)]
struct Operand {
    dtype: DType,
    shape: Vec<usize>,
    /// Whether all of an input is one element in memory.
    is_repeated: bool,
}

impl<'a, B: Backend> Trial<'a, B> {
    fn new(device: &'a B, seed: u64) -> Self {
        let mut random = Random::new(seed);
        // No axis is 1, since that would broadcast where others are wrong.
        let mut trial = Self { device, sizes: std::array::from_fn(|_| 2 + random.below(6)), random };
        let [tokens, top_k, width, more] = trial.sizes_of("TKIE");
        for (letter, size) in [('E', top_k + more), ('R', tokens * top_k), ('J', 2 * width), ('O', 1)] {
            trial.set(letter, size);
        }
        trial
    }

    fn set(&mut self, letter: char, size: usize) {
        self.sizes[position(letter)] = size;
    }

    fn shape(&self, axes: &str) -> Vec<usize> {
        axes.chars().map(|letter| self.sizes[position(letter)]).collect()
    }

    fn sizes_of<const N: usize>(&self, axes: &str) -> [usize; N] {
        self.shape(axes).try_into().expect("there is a letter for each size")
    }

    /// Tries an op that writes `outputs`, or that allocates its result if there are none.
    fn op<const O: usize, const I: usize>(
        &mut self,
        name: &str,
        outputs: [Argument; O],
        inputs: [Argument; I],
        mut call: impl FnMut([ViewMut<'_, B>; O], [View<'_, B>; I]) -> Result<()>,
    ) -> Outcome {
        let arguments = [&outputs[..], &inputs].concat();
        let outcome = self
            .spoil_each(&arguments, O, &mut |outputs, inputs| call(into_array(outputs), into_array(inputs)));
        outcome.map_err(|error| format!("{name}: {error}").into())
    }

    fn spoil_each(&mut self, arguments: &[Argument], outputs: usize, call: &mut Call<'_, B>) -> Outcome {
        let operand = |&(dtypes, axes): &Argument| Operand {
            dtype: dtypes[0],
            shape: self.shape(axes),
            is_repeated: false,
        };
        let right: Vec<_> = arguments.iter().map(operand).collect();
        let mut repeated = right.clone();
        repeated[outputs..].iter_mut().for_each(|input| input.is_repeated = true);
        for operands in [&right, &repeated] {
            let (result, written) = self.call(operands, outputs, call)?;
            result.map_err(|error| format!("{operands:?} was refused: {error}"))?;
            written.iter().try_for_each(|output| output.read().map(drop))?;
        }

        for operands in self.spoiled(arguments, &right, outputs) {
            let (result, written) = self.call(&operands, outputs, call)?;
            let error = result.err().ok_or_else(|| format!("{operands:?} was taken"))?;
            if error.kind() != ErrorKind::InvalidArgument || !error.to_string().contains('`') {
                return Err(format!(
                    "{operands:?} gave {:?}, which must name an argument: {error}",
                    error.kind()
                )
                .into());
            }
            for output in written {
                if !output.is_untouched()? {
                    return Err(format!("{operands:?} was refused, but wrote an output").into());
                }
            }
        }
        Ok(())
    }

    /// Calls that each have one fault.
    fn spoiled(&mut self, arguments: &[Argument], right: &[Operand], outputs: usize) -> Vec<Vec<Operand>> {
        let mut all = Vec::new();
        for (index, &(dtypes, axes)) in arguments.iter().enumerate() {
            let mut with = |change: &mut dyn FnMut(&mut Operand)| {
                let mut operands = right.to_vec();
                change(&mut operands[index]);
                all.push(operands);
            };
            for &dtype in ANY.iter().filter(|dtype| !dtypes.contains(dtype)) {
                with(&mut |operand| operand.dtype = dtype);
            }
            let tied: Vec<_> = axes.match_indices(char::is_uppercase).map(|(axis, _)| axis).collect();
            for &axis in &tied {
                with(&mut |operand| operand.shape[axis] = 0);
                with(&mut |operand| operand.shape[axis] += 1 + self.random.below(40));
                if index >= outputs {
                    // The right extent in its low 32 bits.
                    with(&mut |operand| {
                        (operand.shape[axis], operand.is_repeated) = (operand.shape[axis] + (1 << 32), true)
                    });
                }
            }
            if !tied.is_empty() {
                with(&mut |operand| operand.shape.push(41));
                with(&mut |operand| operand.shape = vec![41; operand.shape.len() - 1]);
            }
        }
        for letter in
            OF_METADATA.chars().filter(|&letter| arguments.iter().any(|(_, axes)| axes.contains(letter)))
        {
            let mut operands = right.to_vec();
            for (operand, (_, axes)) in operands.iter_mut().zip(arguments) {
                axes.match_indices(letter).for_each(|(axis, _)| operand.shape[axis] += 1);
            }
            all.push(operands);
        }
        all
    }

    /// The op's result, and its outputs.
    fn call(
        &mut self,
        operands: &[Operand],
        outputs: usize,
        call: &mut Call<'_, B>,
    ) -> Outcome<(Result<()>, Vec<Placed<B>>)> {
        let (output_operands, input_operands) = operands.split_at(outputs);
        let output =
            |operand: &Operand| Placed::output(self.device, operand.dtype, &operand.shape, Placement::Packed);
        let mut outputs = output_operands.iter().map(output).collect::<Outcome<Vec<_>>>()?;
        let inputs =
            input_operands.iter().map(|operand| self.garbage(operand)).collect::<Outcome<Vec<_>>>()?;
        let views =
            inputs.iter().zip(input_operands).map(|(input, operand)| input.view().broadcast(&operand.shape));
        let result = call(outputs.iter_mut().map(Placed::view_mut).collect(), views.collect::<Result<_>>()?);
        Ok((result, outputs))
    }

    fn garbage(&mut self, operand: &Operand) -> Outcome<Placed<B>> {
        let kinds = match operand.dtype.is_float() {
            true => [0.0, 1.0, -2.0, 1e30, f64::NAN, f64::NEG_INFINITY],
            false => [0.0, 1.0, 2.0, -1.0, i32::MAX.into(), i32::MIN.into()],
        };
        let shape = if operand.is_repeated { &[][..] } else { &operand.shape };
        let values = ArrayD::from_shape_simple_fn(shape, || kinds[self.random.below(kinds.len())]);
        Placed::input(self.device, operand.dtype, &values, Placement::Packed)
    }
}

fn position(letter: char) -> usize {
    letter.to_ascii_uppercase() as usize - 'A' as usize
}
