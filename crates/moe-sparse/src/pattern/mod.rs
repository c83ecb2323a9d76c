//! Where a sparse tensor's entries are.

mod masks;
mod order;
mod side;
mod structure;
mod topology;

use std::fmt::{self, Display};
use std::sync::{Arc, OnceLock};

use moe_core::contract::Device;
use moe_core::{Result, Tensor, View};

use crate::check::{Check, zeros};
use crate::contract::Index;
pub(crate) use order::OrderedPattern;
use side::{Side, upload};
pub(crate) use structure::{Grid, Structure};

const CHECK: Check = Check("pattern");

/// What an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// One element.
    Csr,
    /// A square block of 16, 32, 64 or 128.
    Blocks(usize),
}

impl Format {
    /// The side of an entry: 1 for CSR.
    pub fn block(self) -> usize {
        match self {
            Self::Csr => 1,
            Self::Blocks(block) => block,
        }
    }

    fn checked_block(self) -> Result<usize> {
        CHECK.that(matches!(self, Self::Csr | Self::Blocks(16 | 32 | 64 | 128)), || {
            format!("`block` is {}, expected 16, 32, 64 or 128", self.block())
        })?;
        Ok(self.block())
    }
}

/// The places of the entries, without values. It is checked when it is made and never changes, so clones share it.
///
/// It lives on the device, and keeps a copy on the host. Making one waits for the device.
#[derive(Clone)]
pub struct Pattern<B: Device> {
    shared: Arc<Shared<B>>,
    /// Set only once `shared.transpose` is.
    is_transpose: bool,
    /// See [`queued_on`](Self::queued_on).
    queue: Option<B>,
}

struct Shared<B: Device> {
    original: Side<B>,
    transpose: OnceLock<Transpose<B>>,
}

struct Transpose<B: Device> {
    side: Side<B>,
    /// For the original and then the transpose: where the other one holds each entry.
    sources: [Tensor<B>; 2],
}

impl<B: Device> Pattern<B> {
    /// From compressed rows. `shape` is in elements: `[M, N]`, or for blocks `[C, M, N]`.
    ///
    /// `offsets` says where each row starts in `columns`, and then where the last ends. Columns must rise within a
    /// row. For blocks both count blocks, and the rows of each head follow those of the one before.
    pub fn new<I: Copy + Display + TryInto<usize>>(
        device: &B,
        format: Format,
        shape: &[usize],
        offsets: &[I],
        columns: &[I],
    ) -> Result<Self> {
        Self::upload(device, Structure::checked(Grid::new(format, "shape", shape)?, offsets, columns)?)
    }

    /// CSR with an entry at each `[row, column]`. They may come in any order, but only once.
    pub fn from_coordinates(device: &B, shape: [usize; 2], coordinates: &[[usize; 2]]) -> Result<Self> {
        Self::upload(device, Structure::from_coordinates(shape, coordinates)?.0)
    }

    pub(crate) fn upload(device: &B, structure: Structure) -> Result<Self> {
        let shared = Shared { original: Side::new(device, structure)?, transpose: OnceLock::new() };
        Ok(Self { shared: Arc::new(shared), is_transpose: false, queue: None })
    }

    /// The same pattern on another device, of any back end.
    pub fn to_device<Other: Device>(&self, device: &Other) -> Result<Pattern<Other>> {
        Pattern::upload(device, self.structure().clone())
    }

    /// Each head's transpose. The first call builds it, and waits for the device; all clones then share it.
    pub fn transpose(&self) -> Result<Self> {
        if self.shared.transpose.get().is_none() {
            let (structure, sources) = self.structure().transposed()?;
            let mut inverse = zeros(sources.len())?;
            (0..).zip(&sources).for_each(|(entry, &source)| inverse[source as usize] = entry);
            let sources = [upload(self.device(), &inverse)?, upload(self.device(), &sources)?];
            let side = Side::new(self.device(), structure)?;
            // If another thread was faster, its equal copy stays.
            self.shared.transpose.get_or_init(|| Transpose { side, sources });
        }
        Ok(Self { is_transpose: !self.is_transpose, ..self.clone() })
    }

    /// The device that holds it.
    pub fn device(&self) -> &B {
        self.queue.as_ref().unwrap_or(self.shared.original.device())
    }

    /// The same pattern, whose ops run on `device`: another stream of the one that holds it. For moekit's own crates.
    #[doc(hidden)]
    #[must_use]
    pub fn queued_on(self, device: &B) -> Self {
        Self { queue: Some(device.clone()), ..self }
    }

    /// What an entry is.
    pub fn format(&self) -> Format {
        self.structure().grid.format
    }

    /// In elements: `[M, N]`, or for blocks `[C, M, N]`.
    pub fn shape(&self) -> Vec<usize> {
        self.dense_shape(0, self.matrix_shape()).split_off(1)
    }

    /// The number of stored elements, or of stored blocks, in all heads.
    pub fn entries(&self) -> usize {
        self.structure().columns.len()
    }

    /// As [`new`](Self::new) takes them.
    pub fn offsets(&self) -> &[i32] {
        &self.structure().offsets
    }

    /// As [`new`](Self::new) takes them.
    pub fn columns(&self) -> &[i32] {
        &self.structure().columns
    }

    /// Each entry's `[row, column]`, counted as [`new`](Self::new) does.
    pub fn coordinates(&self) -> impl Iterator<Item = [usize; 2]> {
        let own = self.structure();
        let places =
            move |line| own.columns[own.entries_of(line)].iter().map(move |&column| [line, column as usize]);
        (0..own.grid.lines()).flat_map(places)
    }

    pub(crate) fn heads(&self) -> usize {
        self.structure().grid.heads
    }

    /// `[M, N]`.
    pub(crate) fn matrix_shape(&self) -> [usize; 2] {
        let grid = self.structure().grid;
        [grid.rows, grid.columns].map(|extent| extent * grid.format.block())
    }

    /// That of a dense operand whose matrices have this shape.
    pub(crate) fn dense_shape(&self, batch: usize, [rows, columns]: [usize; 2]) -> Vec<usize> {
        match self.format() {
            Format::Csr => vec![batch, rows, columns],
            Format::Blocks(_) => vec![batch, self.heads(), rows, columns],
        }
    }

    pub(crate) fn values_shape(&self, batch: usize) -> Vec<usize> {
        match self.format() {
            Format::Csr => vec![batch, self.entries()],
            Format::Blocks(block) => vec![batch, self.entries(), block, block],
        }
    }

    pub(crate) fn index(&self) -> Index<'_, B> {
        self.side().index()
    }

    /// Where the transpose holds each entry, once [`transpose`](Self::transpose) has been called.
    pub(crate) fn sources(&self) -> Option<View<'_, B>> {
        self.shared.transpose.get().map(|transpose| transpose.sources[usize::from(self.is_transpose)].view())
    }

    fn side(&self) -> &Side<B> {
        match self.shared.transpose.get() {
            Some(transpose) if self.is_transpose => &transpose.side,
            _ => &self.shared.original,
        }
    }

    fn structure(&self) -> &Structure {
        &self.side().structure
    }
}

/// Equal formats, shapes and places, on whatever devices.
impl<B: Device, Other: Device> PartialEq<Pattern<Other>> for Pattern<B> {
    fn eq(&self, other: &Pattern<Other>) -> bool {
        std::ptr::eq(self.structure(), other.structure()) || self.structure() == other.structure()
    }
}

impl<B: Device> Eq for Pattern<B> {}

impl<B: Device> fmt::Debug for Pattern<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} {:?} with {} entries", self.format(), self.shape(), self.entries())
    }
}
