//! Tensors placed awkwardly in device memory, among guard bytes.

use std::env;
use std::sync::LazyLock;

use moe_core::contract::Device;
use moe_core::{DType, Layout, Tensor, View, ViewMut};
use ndarray::{Array, ArrayD, ArrayViewD, Dimension};
use proptest::prelude::*;
use proptest::sample::select;

use super::Outcome;
use super::data::{decode, encode, encode_all};

const GUARD_BYTES: usize = 256;
/// NaN in every float dtype.
const POISON: u8 = 0xff;

/// Whether a tensor ends where its allocation does. Only then can a sanitizer see a read just past it.
static IS_UNGUARDED: LazyLock<bool> = LazyLock::new(|| env::var_os("MOEKIT_UNGUARDED").is_some());

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Packed,
    /// Rows start on 16 bytes, with gaps between them.
    Pitched,
    /// One element in, with an odd pitch.
    Odd,
    /// The last two axes swapped.
    Transposed,
    /// Every other element.
    Spread,
}

impl Placement {
    /// `N` placements: half the time all of the kinds that fast kernels take.
    pub fn strategy<const N: usize>() -> impl Strategy<Value = [Self; N]> {
        use Placement::*;
        let from = |kinds: &'static [Self]| std::array::from_fn::<_, N, _>(move |_| select(kinds));
        prop_oneof![from(&[Packed, Pitched]), from(&[Packed, Pitched, Odd, Transposed, Spread])]
    }

    /// The layout, and the bytes to allocate for it.
    fn arrange(self, dtype: DType, shape: &[usize]) -> Outcome<(Layout, usize)> {
        let (size, rank) = (dtype.size(), shape.len());
        let mut order: Vec<usize> = (0..rank).rev().collect();
        if self == Self::Transposed && rank > 1 {
            order.swap(0, 1);
        }
        let (mut strides, mut step) = (vec![0; rank], 1 + usize::from(self == Self::Spread));
        for axis in order {
            strides[axis] = step;
            step *= shape[axis].max(1);
            step = match self {
                Self::Pitched => (step + 1).next_multiple_of(16 / size),
                Self::Odd => (step + 1) | 1,
                _ => step,
            };
        }
        let offset = GUARD_BYTES + if self == Self::Odd { size } else { 0 };
        let layout = Layout::strided(dtype, shape, &strides, offset)?;
        if *IS_UNGUARDED {
            return Ok((layout, offsets(&layout).into_iter().max().map_or(0, |last| last + size)));
        }
        Ok((layout, offset + step * size + GUARD_BYTES))
    }
}

pub struct Placed<B: Device> {
    bytes: Tensor<B>,
    layout: Layout,
}

/// The byte offset of each element, in row-major order.
fn offsets(layout: &Layout) -> Vec<usize> {
    let axes = layout.shape().iter().zip(layout.strides());
    axes.fold(vec![layout.byte_offset()], |starts, (&extent, &stride)| {
        let step = stride * layout.dtype().size();
        starts.into_iter().flat_map(|start| (0..extent).map(move |index| start + index * step)).collect()
    })
}

/// `length` bytes with `values` where `layout` has them, and NaN elsewhere.
fn put(layout: &Layout, length: usize, values: ArrayViewD<'_, f64>) -> Vec<u8> {
    let (mut bytes, dtype) = (vec![POISON; length], layout.dtype());
    for (offset, &value) in offsets(layout).into_iter().zip(values) {
        bytes[offset..][..dtype.size()].copy_from_slice(&encode(dtype, value)[..dtype.size()]);
    }
    bytes
}

fn get(layout: &Layout, bytes: &[u8]) -> Outcome<ArrayD<f64>> {
    let values = offsets(layout).into_iter().map(|offset| decode(layout.dtype(), &bytes[offset..]));
    Ok(ArrayD::from_shape_vec(layout.shape(), values.collect())?)
}

fn expect_guards(layout: &Layout, mut bytes: Vec<u8>) -> Outcome {
    for offset in offsets(layout) {
        bytes[offset..][..layout.dtype().size()].fill(POISON);
    }
    match bytes.iter().position(|&byte| byte != POISON) {
        Some(offset) => Err(format!("byte {offset} was written, outside the output {layout:?}").into()),
        None => Ok(()),
    }
}

impl<B: Device> Placed<B> {
    /// `values`, with NaN all around and between them.
    pub fn input<D: Dimension>(
        device: &B,
        dtype: DType,
        values: &Array<f64, D>,
        placement: Placement,
    ) -> Outcome<Self> {
        let (layout, length) = placement.arrange(dtype, values.shape())?;
        Self::over(device, put(&layout, length, values.view().into_dyn()), layout)
    }

    fn over(device: &B, bytes: Vec<u8>, layout: Layout) -> Outcome<Self> {
        // The CPU pads its own allocations, but not those that it adopts.
        let shape = [bytes.len()];
        let bytes = match *IS_UNGUARDED {
            true => Tensor::adopt(device, DType::U8, bytes, &shape)?,
            false => Tensor::from_slice(device, &bytes, &shape)?,
        };
        Ok(Self { bytes, layout })
    }

    pub fn optional<D: Dimension>(
        device: &B,
        dtype: DType,
        values: Option<&Array<f64, D>>,
        placement: Placement,
    ) -> Outcome<Option<Self>> {
        values.map(|values| Self::input(device, dtype, values, placement)).transpose()
    }

    /// Nothing but NaN.
    pub fn output(device: &B, dtype: DType, shape: &[usize], placement: Placement) -> Outcome<Self> {
        let (layout, length) = placement.arrange(dtype, shape)?;
        Self::over(device, vec![POISON; length], layout)
    }

    pub fn view(&self) -> View<'_, B> {
        View::new(self.bytes.view().memory(), self.layout).expect("the layout was made for these bytes")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        ViewMut::new(self.bytes.view_mut().into_memory(), self.layout)
            .expect("the layout was made for these bytes")
    }

    pub fn is_untouched(&self) -> Outcome<bool> {
        Ok(self.bytes.to_bytes()?.iter().all(|&byte| byte == POISON))
    }

    /// The elements, if nothing else was written.
    pub fn read(&self) -> Outcome<ArrayD<f64>> {
        let bytes = self.bytes.to_bytes()?;
        let values = get(&self.layout, &bytes)?;
        expect_guards(&self.layout, bytes)?;
        Ok(values)
    }
}

/// The dtype, shape and placement of an output.
pub type Output<'a> = (DType, &'a [usize], Placement);

/// Runs `op` twice into fresh, poisoned `outputs`, and returns their elements if both runs agree bit for bit.
pub fn run_twice<B: Device, const N: usize>(
    device: &B,
    outputs: [Output<'_>; N],
    op: impl FnMut([ViewMut<'_, B>; N]) -> moe_core::Result<()>,
) -> Outcome<[ArrayD<f64>; N]> {
    run_twice_onto(device, outputs, None, op)
}

/// [`run_twice`], with outputs that start as `old` if that is given.
pub fn run_twice_onto<B: Device, const N: usize>(
    device: &B,
    outputs: [Output<'_>; N],
    old: Option<&ArrayD<f64>>,
    mut op: impl FnMut([ViewMut<'_, B>; N]) -> moe_core::Result<()>,
) -> Outcome<[ArrayD<f64>; N]> {
    let place = |&(dtype, shape, placement): &Output<'_>| match old {
        Some(old) => Placed::input(device, dtype, old, placement),
        None => Placed::output(device, dtype, shape, placement),
    };
    run_twice_on(|| outputs.iter().map(place).collect(), |views| op(into_array(views))).map(into_array)
}

/// [`run_twice`], with any number of outputs from `place`.
pub fn run_twice_on<B: Device>(
    place: impl Fn() -> Outcome<Vec<Placed<B>>>,
    mut op: impl FnMut(Vec<ViewMut<'_, B>>) -> moe_core::Result<()>,
) -> Outcome<Vec<ArrayD<f64>>> {
    let mut run = || {
        let mut placed = place()?;
        op(placed.iter_mut().map(Placed::view_mut).collect())?;
        Outcome::Ok(placed)
    };
    let (first, second) = (run()?, run()?);
    let values = first.iter().map(Placed::read).collect::<Outcome<_>>()?;
    for (first, second) in first.iter().zip(&second) {
        if first.bytes.to_bytes()? != second.bytes.to_bytes()? {
            return Err("two runs gave different bits".into());
        }
    }
    Ok(values)
}

pub fn into_array<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|_| unreachable!("there is one item for each operand"))
}

/// The elements of any view, read without the help of any op.
pub fn download<'a, B: Device>(device: &B, view: impl Into<View<'a, B>>) -> Outcome<ArrayD<f64>> {
    use moe_core::contract::Memory;
    let view = view.into();
    let mut bytes = vec![0; view.memory().byte_count()];
    device.read(view.memory(), 0, &mut bytes)?;
    get(view.layout(), &bytes)
}

/// A plain tensor of `values`.
pub fn upload<'a, B: Device>(
    device: &B,
    dtype: DType,
    values: impl IntoIterator<Item = &'a f64>,
    shape: &[usize],
) -> Outcome<Tensor<B>> {
    Ok(Tensor::from_bytes(device, dtype, &encode_all(dtype, &mut values.into_iter()), shape)?)
}

/// Fills the memory behind `view` with NaN.
pub fn poison<B: Device>(device: &B, view: ViewMut<'_, B>) -> moe_core::Result<()> {
    let bytes = vec![POISON; view.layout().element_count() * view.dtype().size()];
    device.write(view.into_memory(), 0, &bytes)
}
