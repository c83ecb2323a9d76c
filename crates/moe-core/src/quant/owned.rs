//! Weights that own their memory.

use super::composite::{Composite, Part, Source, check_halves};
use crate::contract::{Device, MatmulOps, ReadOnlyBytes, RepackRequest, UnpackRequest};
use crate::internal::check::{Check, any};
use crate::internal::{Format, gguf_planes};
use crate::tensor::read_only::ReadOnlyTensor;
use crate::{Blocks, DType, Error, ErrorKind, Layout, Packed, Packing, Repacked, Result, Tensor, Weights};

/// [`Weights`] that own their memory, for a [`Layer`](crate::Layer). A tensor converts into dense ones.
#[derive(Debug)]
pub struct OwnedWeights<B: Device> {
    /// One, or the gate's and the up projection's.
    stacks: Vec<Stack<B>>,
}

#[derive(Debug)]
struct Stack<B: Device> {
    storage: Storage<B>,
    /// See [`Part::order`].
    order: Option<Tensor<B>>,
}

#[derive(Debug)]
enum Storage<B: Device> {
    Dense(Tensor<B>),
    /// The codes and the scales.
    Packed(Packing, [Tensor<B>; 2]),
    Blocks(Packing, ReadOnlyTensor<B>),
    Repacked {
        packing: Packing,
        shape: [usize; 3],
        bytes: Tensor<B>,
        /// Of the codes and the scales that they were made from.
        planes: Box<[Layout; 2]>,
    },
}

impl<B: Device> OwnedWeights<B> {
    /// See [`Packed::new`].
    pub fn packed(packing: Packing, codes: Tensor<B>, scales: Tensor<B>) -> Result<Self> {
        Packed::new(packing, &codes, &scales)?;
        Ok(Self::one(Storage::Packed(packing, [codes, scales])))
    }

    /// See [`Blocks::new`], which has the `shape` of `bytes`. The CPU keeps them and never writes to them, so they may be
    /// a read-only mapping of a file, or an `Arc<[u8]>` that several layers share.
    pub fn blocks(device: &B, packing: Packing, bytes: impl ReadOnlyBytes, shape: &[usize]) -> Result<Self> {
        let bytes = ReadOnlyTensor::new(device, bytes, shape)?;
        Blocks::new(packing, bytes.view())?;
        Ok(Self::one(Storage::Blocks(packing, bytes)))
    }

    /// See [`Weights::gate_and_up`]. Each half may have a column order of its own.
    pub fn gate_and_up(gate: impl Into<Self>, up: impl Into<Self>) -> Result<Self> {
        let (gate, up) = (gate.into(), up.into());
        for (name, half) in [("gate", &gate), ("up", &up)] {
            Check("gate_and_up")
                .that(half.stacks.len() == 1, || format!("`{name}` already has two halves"))?;
        }
        check_halves([&gate, &up].map(|half| half.stacks[0].storage.weights()))?;
        Ok(Self { stacks: gate.stacks.into_iter().chain(up.stacks).collect() })
    }

    /// Says that stored column `j` of matrix `e` multiplies the input `order[e * inputs + j]`, as in GPTQ's act-order.
    ///
    /// Each matrix's part of `order` is a permutation. Only a first projection can have an order. To reorder the
    /// columns of the second, reorder the rows of the first.
    pub fn with_column_order(mut self, order: &[usize]) -> Result<Self> {
        let check = Check("with_column_order");
        let [Stack { storage, order: slot @ None }] = self.stacks.as_mut_slice() else {
            return Err(check.error("`self` already has a column order, or two halves"));
        };
        let [matrices, _, inputs] =
            storage.weights().shape(check, "self", [any("experts"), any("outputs"), any("inputs")])?;
        check.that(Some(order.len()) == matrices.checked_mul(inputs), || {
            format!("`order` has {} entries, expected {matrices} matrices of {inputs} inputs", order.len())
        })?;
        let mut both = vec![-1i32; 2 * order.len()];
        let (forward, inverse) = both.split_at_mut(order.len());
        for (position, &input) in order.iter().enumerate() {
            let (matrix, column) = (position / inputs, position % inputs);
            check.that(input < inputs && inverse[matrix * inputs + input] < 0, || {
                format!("`order` has {input} at column {column} of matrix {matrix}, expected each of 0..{inputs} once")
            })?;
            (forward[position], inverse[matrix * inputs + input]) = (input as i32, column as i32);
        }
        *slot = Some(Tensor::from_slice(storage.device(), &both, &[2, matrices, inputs])?.protected());
        Ok(self)
    }

    /// A copy on `device`. GGUF's blocks become two planes, which every back end reads.
    ///
    /// [`Repacked`](Self::repacked) weights are refused, since only their own back end knows their layout. Load them
    /// on a CPU without interleaving instead, and copy them from there.
    pub fn to_device<C: Device>(&self, device: &C) -> Result<OwnedWeights<C>> {
        let copy = |Stack { storage, order }: &Stack<B>| {
            let order =
                order.as_ref().map(|order| order.to_device(device).map(Tensor::protected)).transpose()?;
            Ok(Stack { storage: storage.to_device(device)?, order })
        };
        Ok(OwnedWeights { stacks: self.stacks.iter().map(copy).collect::<Result<_>>()? })
    }

    fn one(storage: Storage<B>) -> Self {
        Self { stacks: vec![Stack { storage, order: None }] }
    }

    pub(crate) fn dense_mut(&mut self) -> Option<&mut Tensor<B>> {
        match self.stacks.as_mut_slice() {
            [Stack { storage: Storage::Dense(values), order: None }] => Some(values),
            _ => None,
        }
    }

    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let parts = self.stacks.iter().map(|Stack { storage, order }| Part {
            weights: storage.weights(),
            order: order.as_ref().map(Tensor::view),
        });
        parts.collect()
    }
}

impl<B: MatmulOps> OwnedWeights<B> {
    /// The same weights in the layout that their device multiplies fastest. No value changes.
    ///
    /// Only quantised weights can have another layout. CUDA has one from sm_80 on, and so has a CPU that was asked to
    /// interleave them. All others come back as they are. The old memory is freed, but both layouts must fit during the
    /// call.
    pub fn repacked(self) -> Result<Self> {
        self.map_storage(Storage::repacked)
    }

    /// The inverse of [`repacked`](Self::repacked), for FP8 and MXFP4.
    pub(crate) fn unpacked(self) -> Result<Self> {
        self.map_storage(Storage::unpacked)
    }

    fn map_storage(self, change: fn(Storage<B>) -> Result<Storage<B>>) -> Result<Self> {
        let changed = |Stack { storage, order }: Stack<B>| Ok(Stack { storage: change(storage)?, order });
        Ok(Self { stacks: self.stacks.into_iter().map(changed).collect::<Result<_>>()? })
    }
}

impl<B: MatmulOps> Storage<B> {
    fn repacked(self) -> Result<Self> {
        if let Self::Blocks(packing, _) = self {
            // Planes of no matrices ask the device without copying anything.
            let (device, [_, rows, inputs]) = (self.device(), self.weights().stored_shape());
            let [codes, scales] = empty_planes(device, packing, [0, rows, inputs])?;
            if device.reads_blocks()
                && device.repacked_bytes(Packed::new(packing, &codes, &scales)?).is_some()
            {
                let planes = self.to_device(device)?;
                drop(self);
                return planes.repacked();
            }
        }
        let (device, Weights::Packed(weights)) = (self.device(), self.weights()) else { return Ok(self) };
        let Some(count) = device.repacked_bytes(weights) else { return Ok(self) };
        let mut bytes = Tensor::empty(device, DType::U8, &[weights.stored_shape()[0], count])?;
        device.repack(RepackRequest { out: bytes.view_mut(), weights })?;
        let planes = Box::new([weights.codes(), weights.scales()].map(|plane| *plane.layout()));
        Ok(Self::Repacked { packing: weights.packing(), shape: weights.stored_shape(), bytes, planes })
    }

    fn unpacked(self) -> Result<Self> {
        let (Self::Repacked { planes, .. }, Weights::Repacked(weights)) = (&self, self.weights()) else {
            return Ok(self);
        };
        let empty = |plane: &Layout| Tensor::empty(self.device(), plane.dtype(), plane.shape());
        let (mut codes, mut scales) = (empty(&planes[0])?, empty(&planes[1])?);
        self.device().unpack(UnpackRequest {
            codes: codes.view_mut(),
            scales: scales.view_mut(),
            weights,
        })?;
        Ok(Self::Packed(weights.packing(), [codes, scales]))
    }
}

impl<B: Device> Storage<B> {
    fn weights(&self) -> Weights<'_, B> {
        let weights = match self {
            Self::Dense(values) => Ok(values.into()),
            Self::Packed(packing, [codes, scales]) => {
                Packed::new(*packing, codes, scales).map(Weights::Packed)
            }
            Self::Blocks(packing, bytes) => Blocks::new(*packing, bytes.view()).map(Weights::Blocks),
            Self::Repacked { packing, shape, bytes, .. } => {
                Ok(Weights::Repacked(Repacked::new(*packing, *shape, bytes.view())))
            }
        };
        weights.expect("they were checked as they came")
    }

    fn to_device<C: Device>(&self, device: &C) -> Result<Storage<C>> {
        match self {
            Self::Dense(values) => values.to_device(device).map(Storage::Dense),
            Self::Packed(packing, [codes, scales]) => {
                Ok(Storage::Packed(*packing, [codes.to_device(device)?, scales.to_device(device)?]))
            }
            Self::Blocks(packing, bytes) => {
                let (format, shape @ [matrices, ..]) = (Format::of(*packing), self.weights().stored_shape());
                let mut planes = empty_planes(device, *packing, shape)?;
                let mut blocks = vec![0; bytes.view().layout().byte_end() / matrices.max(1)];
                for matrix in 0..matrices {
                    bytes.device().read(bytes.view().memory(), matrix * blocks.len(), &mut blocks)?;
                    for (plane, own) in planes.iter_mut().zip(gguf_planes(format, &blocks)) {
                        device.write(plane.view_mut().into_memory(), matrix * own.len(), &own)?;
                    }
                }
                Ok(Storage::Packed(*packing, planes))
            }
            Self::Repacked { packing, .. } => Err(Error::new(
                ErrorKind::Unsupported,
                "to_device",
                format!(
                    "the {packing} weights are repacked for their device; load them on a CPU without interleaving, and copy them from there"
                ),
            )),
        }
    }

    fn device(&self) -> &B {
        match self {
            Self::Dense(first) | Self::Packed(_, [first, _]) | Self::Repacked { bytes: first, .. } => {
                first.device()
            }
            Self::Blocks(_, bytes) => bytes.device(),
        }
    }
}

/// Room for the codes and the scales of GGUF's blocks.
fn empty_planes<B: Device>(device: &B, packing: Packing, shape: [usize; 3]) -> Result<[Tensor<B>; 2]> {
    let [matrices, rows, inputs] = shape;
    let [codes, scales] = packing.parts().map(|(dtype, count)| {
        Tensor::empty(device, dtype, &[matrices, rows, inputs / packing.block() * count])
    });
    Ok([codes?, scales?])
}

impl<B: Device> From<Tensor<B>> for OwnedWeights<B> {
    fn from(values: Tensor<B>) -> Self {
        Self::one(Storage::Dense(values))
    }
}

impl<'a, B: Device> From<&'a OwnedWeights<B>> for Weights<'a, B> {
    fn from(owned: &'a OwnedWeights<B>) -> Self {
        match owned.stacks.as_slice() {
            [Stack { storage, order: None }] => storage.weights(),
            _ => Self::Composite(Composite::new(Source::Owned(owned))),
        }
    }
}
