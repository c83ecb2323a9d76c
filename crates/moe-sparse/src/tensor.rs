//! Sparse tensors that own their values.

use moe_core::contract::Device;
use moe_core::{DType, Result, Tensor, View, ViewMut, convert, convert_into};

use crate::check::{AnyView, Check};
use crate::contract::{MoveRequest, Movement};
use crate::pattern::{Grid, Structure};
use crate::{Format, Pattern, SparseBackend, SparseView, sample};

const CHECK: Check = Check("sparse");

/// A shared [`Pattern`], and a batch of values for its entries.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::sparse::{self, Format, SoftmaxOptions, SparseTensor};
/// use moekit::{Cpu, Tensor};
///
/// let device = Cpu::new();
/// let dense = Tensor::from_slice(&device, &[2.0f32, 2.0, 0.0, 5.0], &[1, 2, 2])?;
/// let a = SparseTensor::from_dense(&device, &dense, Format::Csr)?;
/// assert_eq!(a.pattern().columns(), [0, 1, 1]);
///
/// let shares = sparse::softmax(&device, &a, SoftmaxOptions::new())?;
/// let b = Tensor::from_slice(&device, &[10.0f32, 20.0], &[1, 2, 1])?;
/// assert_eq!(sparse::sparse_dense_matmul(&device, &shares, &b)?.to_vec::<f32>()?, [15.0, 20.0]);
///
/// let products = sparse::masked_matmul(&device, &b, b.view().transpose(1, 2)?, a.pattern())?;
/// assert_eq!(products.values().to_vec::<f32>()?, [100.0, 200.0, 400.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct SparseTensor<B: Device> {
    pattern: Pattern<B>,
    values: Tensor<B>,
}

impl<B: Device> SparseTensor<B> {
    /// `values` is f32, f16 or bf16: `[B, entries]`, or for blocks `[B, entries, block, block]`.
    pub fn new(pattern: &Pattern<B>, values: Tensor<B>) -> Result<Self> {
        SparseView::new(pattern, &values)?;
        Ok(Self { pattern: pattern.clone(), values })
    }

    /// With arbitrary values, to be an op's destination.
    pub fn empty(pattern: &Pattern<B>, dtype: DType, batch: usize) -> Result<Self> {
        Self::new(pattern, Tensor::empty(pattern.device(), dtype, &pattern.values_shape(batch))?)
    }

    /// Where the entries are.
    pub fn pattern(&self) -> &Pattern<B> {
        &self.pattern
    }

    /// See [`new`](Self::new) for their shape.
    pub fn values(&self) -> &Tensor<B> {
        &self.values
    }

    /// The values, writable.
    pub fn values_mut(&mut self) -> ViewMut<'_, B> {
        self.values.view_mut()
    }

    /// The values, without the pattern.
    pub fn into_values(self) -> Tensor<B> {
        self.values
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }

    /// The dense shape: `[B, M, N]`, or for blocks `[B, C, M, N]`.
    pub fn shape(&self) -> Vec<usize> {
        self.view().shape()
    }

    /// The whole tensor, borrowed.
    pub fn view(&self) -> SparseView<'_, B> {
        SparseView::new(&self.pattern, &self.values).expect("`new` made the same view")
    }

    /// A copy on another device, of any back end. It goes through the host.
    pub fn to_device<Other: Device>(&self, device: &Other) -> Result<SparseTensor<Other>> {
        let values = Tensor::adopt(device, self.dtype(), self.values.to_bytes()?, self.values.shape())?;
        SparseTensor::new(&self.pattern.to_device(device)?, values)
    }
}

impl<B: SparseBackend> SparseTensor<B> {
    /// Stores the places where any matrix of the batch is not zero. `dense` is `[B, M, N]`, or for blocks
    /// `[B, C, M, N]`. This reads it back; with a pattern at hand, use [`sample`].
    pub fn from_dense<'a>(device: &B, dense: impl Into<View<'a, B>>, format: Format) -> Result<Self> {
        let (dense, rows, columns) = (dense.into(), ("rows", None), ("columns", None));
        match format {
            Format::Csr => CHECK.floats("dense", dense.layout(), &[("batch", None), rows, columns])?,
            _ => CHECK.floats("dense", dense.layout(), &[("batch", None), ("heads", None), rows, columns])?,
        }
        let grid = Grid::new(format, "dense", &dense.shape()[1..])?;
        sample(device, dense, &Pattern::covering(device, dense, grid, format.block())?)
    }

    /// CSR from `values`, `[B, entries]`, in the order of `coordinates`. See [`Pattern::from_coordinates`].
    pub fn from_coordinates<'a>(
        device: &B,
        shape: [usize; 2],
        coordinates: &[[usize; 2]],
        values: impl Into<View<'a, B>>,
    ) -> Result<Self> {
        let (structure, sources) = Structure::from_coordinates(shape, coordinates)?;
        let unordered = SparseView::new(&Pattern::upload(device, structure)?, values)?;
        let sources = Tensor::from_slice(device, &sources, &[sources.len()])?;
        Self::collect(&unordered.pattern, unordered.stored, Some(sources.view()), unordered.dtype())
    }

    /// A deep copy in `dtype`, with the values in the order of the view's own pattern, which it shares.
    pub fn from_view<'a>(view: impl Into<SparseView<'a, B>>, dtype: DType) -> Result<Self> {
        let view = view.into();
        let (values, sources) = view.entries()?;
        Self::collect(&view.pattern, values, sources, dtype)
    }

    fn collect(
        pattern: &Pattern<B>,
        x: View<'_, B>,
        sources: Option<View<'_, B>>,
        dtype: DType,
    ) -> Result<Self> {
        let mut own = Self::empty(pattern, dtype, x.shape()[0])?;
        let out = own.values_mut().reshape(x.shape())?;
        match sources {
            Some(sources) if !out.is_empty() => {
                pattern.device().move_entries(MoveRequest {
                    out,
                    x,
                    movement: Movement::Reorder(sources),
                })?;
            }
            _ => convert_into(pattern.device(), out, x)?,
        }
        Ok(own)
    }

    /// A deep copy.
    pub fn try_clone(&self) -> Result<Self> {
        Self::from_view(self, self.dtype())
    }

    /// A copy with rows and columns swapped. [`SparseView::transpose`] copies nothing.
    pub fn transpose(&self) -> Result<Self> {
        Self::from_view(self.view().transpose()?, self.dtype())
    }

    /// Takes the pattern and a copy of the values of `source`, which has this shape and device. The dtype stays.
    pub fn assign<'a>(&mut self, source: impl Into<SparseView<'a, B>>) -> Result<()> {
        let source = source.into();
        CHECK.that(source.shape() == self.shape(), || {
            format!("`source` has shape {:?}, expected {:?}", source.shape(), self.shape())
        })?;
        self.pattern.device().check_memory(CHECK.0, "source", source.stored.memory())?;
        *self = Self::from_view(source, self.dtype())?;
        Ok(())
    }

    /// Whether the patterns, dtypes and values are equal, on whatever devices. NaN equals nothing. It reads both back.
    pub fn equals<Other: SparseBackend>(&self, other: &SparseTensor<Other>) -> Result<bool> {
        let is_alike =
            self.pattern == other.pattern && self.dtype() == other.dtype() && self.shape() == other.shape();
        Ok(is_alike && self.floats()? == other.floats()?)
    }

    fn floats(&self) -> Result<Vec<f32>> {
        convert(self.pattern.device(), &self.values, DType::F32)?.to_vec()
    }
}
