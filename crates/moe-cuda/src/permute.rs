//! Moving rows: convert, gather and combine.

use moe_core::contract::{ConvertRequest, PermuteOps, PermuteRequest};
use moe_core::{DType, Result, Routing, Scaled, ScaledMut, View};

use crate::Cuda;
use crate::arguments::{Arguments, Matrix};
use crate::kernel::Kernel;
use crate::launch::{blocks_for_warps, launch};

const VECTOR_BYTES: usize = 16;

/// How a row kernel reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packets {
    /// Of the input and the output. `None` looks them up at run time, for single elements at any stride.
    pub dtypes: Option<[DType; 2]>,
    /// Elements in a packet.
    pub width: usize,
    /// Whether bits are moved untouched.
    pub copy: bool,
}

impl Packets {
    const ELEMENTS: Self = Self { dtypes: None, width: 1, copy: false };

    fn vectors(input: DType, output: DType) -> Self {
        Self {
            dtypes: Some([input, output]),
            width: VECTOR_BYTES / input.size().max(output.size()),
            copy: false,
        }
    }

    fn copies(bytes: usize) -> Self {
        let (dtype, width) = match bytes {
            1 => (DType::U8, 1),
            2 => (DType::I16, 1),
            4 => (DType::I32, 1),
            _ => (DType::I64, bytes / 8),
        };
        Self { dtypes: Some([dtype; 2]), width, copy: true }
    }

    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        let floats = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2];
        let vectors = floats.into_iter().flat_map(|input| floats.map(|output| Self::vectors(input, output)));
        vectors.chain([1, 2, 4, 8, 16].map(Self::copies)).chain([Self::ELEMENTS]).collect()
    }
}

/// `Scaled` of rows.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
struct ScaledMatrix {
    values: Matrix,
    scales: Matrix,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Plan {
    row_of_pair: u64,
    pair_of_row: u64,
    tokens: i32,
    top_k: i32,
    rows: i32,
}

impl Plan {
    fn new(arguments: Arguments<'_>, routing: &Routing<Cuda>) -> Result<Self> {
        Ok(Self {
            row_of_pair: arguments.address("routing", routing.row_of_pair())?,
            pair_of_row: arguments.address("routing", routing.pair_of_row())?,
            tokens: routing.tokens() as i32,
            top_k: routing.top_k() as i32,
            rows: routing.rows() as i32,
        })
    }
}

/// The operands of a row kernel, and the widest packets that they allow.
struct Transfer {
    out: ScaledMatrix,
    x: ScaledMatrix,
    weights: Matrix,
    columns: usize,
    packets: Packets,
}

impl Transfer {
    fn new(
        arguments: Arguments<'_>,
        out: ScaledMut<'_, Cuda>,
        (name, x): (&str, Scaled<'_, Cuda>),
        weights: Option<View<'_, Cuda>>,
    ) -> Result<Self> {
        let scaled = |name, values, scales| {
            Ok::<_, moe_core::Error>(ScaledMatrix {
                values: arguments.matrix(name, values)?,
                scales: arguments.optional(name, scales)?,
            })
        };
        let (columns, vectors) =
            (x.values.shape()[1], Packets::vectors(x.values.dtype(), out.values.dtype()));
        let (out, x) = (scaled("out", out.values.view(), out.scales)?, scaled(name, x.values, x.scales)?);
        let fits = out.values.aligned != 0 && x.values.aligned != 0 && columns.is_multiple_of(vectors.width);
        let takes_scales = vectors.dtypes.into_iter().flatten().any(|dtype| dtype.size() == 1);
        let has_scales = out.scales.data != 0 || x.scales.data != 0;
        let packets = if fits && (takes_scales || !has_scales) { vectors } else { Packets::ELEMENTS };
        Ok(Self { out, x, weights: arguments.optional("weights", weights)?, columns, packets })
    }

    /// Switches to moving bits, in the largest unit that every row starts and ends on.
    fn copy_bits(&mut self, size: usize) {
        let matrices = [&mut self.out.values, &mut self.x.values];
        let mut unit = size;
        if matrices.iter().all(|matrix| matrix.column_stride == size as i64) {
            let offsets = matrices.iter().map(|matrix| matrix.data as usize | matrix.row_stride as usize);
            unit = 1
                << offsets.fold(VECTOR_BYTES | (self.columns * size), |all, one| all | one).trailing_zeros();
            matrices.into_iter().for_each(|matrix| matrix.column_stride = unit as i64);
        }
        self.packets = Packets::copies(unit);
        self.columns = self.columns * size / unit * self.packets.width;
    }

    fn launch(&self, cuda: &Cuda, kernel: Kernel, plan: Plan) -> Result<()> {
        let chunks = self.columns.div_ceil(32 * kernel.packets_per_lane() * self.packets.width);
        // Without tokens there can still be unused rows to clear.
        let blocks = blocks_for_warps((plan.tokens as usize).max((plan.rows as usize).div_ceil(32)) * chunks);
        // SAFETY: gather.cu and combine.cu both take these parameters. The core checked the shapes against the
        // routing, whose maps hold only rows below its `rows`, and the packets suit the alignment.
        unsafe { launch!(cuda, kernel, blocks, self.out, self.x, self.weights, plan, self.columns as i32) }
    }
}

impl Cuda {
    fn move_rows(
        &self,
        arguments: Arguments<'_>,
        out: ScaledMut<'_, Self>,
        (name, x): (&str, Scaled<'_, Self>),
        weights: Option<View<'_, Self>>,
        plan: Plan,
    ) -> Result<()> {
        let dtype = x.values.dtype();
        let copies =
            dtype == out.values.dtype() && weights.is_none() && x.scales.is_none() && out.scales.is_none();
        let mut transfer = Transfer::new(arguments, out, (name, x), weights)?;
        if copies {
            transfer.copy_bits(dtype.size());
        }
        transfer.launch(self, Kernel::Gather(transfer.packets), plan)
    }

    /// [`PermuteOps::combine`] for the op that `arguments` names.
    pub(crate) fn sum_rows(
        &self,
        arguments: Arguments<'_>,
        out: ScaledMut<'_, Self>,
        rows: Scaled<'_, Self>,
        weights: Option<View<'_, Self>>,
        routing: &Routing<Self>,
    ) -> Result<()> {
        let plan = Plan::new(arguments, routing)?;
        if plan.top_k == 1 && weights.is_none() {
            // Nothing is summed, so it is a gather with the two maps swapped.
            let Plan { row_of_pair, pair_of_row, tokens, rows: height, top_k } = plan;
            let inverse = Plan {
                row_of_pair: pair_of_row,
                pair_of_row: row_of_pair,
                tokens: height,
                rows: tokens,
                top_k,
            };
            return self.move_rows(arguments, out, ("rows", rows), None, inverse);
        }
        let transfer = Transfer::new(arguments, out, ("rows", rows), weights)?;
        transfer.launch(self, Kernel::Combine(transfer.packets), plan)
    }
}

impl PermuteOps for Cuda {
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()> {
        let rows = request.x.values.shape()[0] as i32;
        let identity = Plan { row_of_pair: 0, pair_of_row: 0, tokens: rows, top_k: 1, rows };
        self.move_rows(self.arguments("convert"), request.out, ("x", request.x), None, identity)
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("gather");
        self.move_rows(
            arguments,
            request.out,
            ("x", request.x),
            request.weights,
            Plan::new(arguments, request.routing)?,
        )
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        self.sum_rows(self.arguments("combine"), request.out, request.x, request.weights, request.routing)
    }
}
