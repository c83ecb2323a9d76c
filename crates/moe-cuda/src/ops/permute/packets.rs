//! How the kernels of permute/rows.cuh read and write: the widest packets that their operands allow.

use std::ffi::CStr;

use moe_core::contract::SCALE_BLOCK;
use moe_core::{DType, Result, View};

use crate::Cuda;
use crate::jit::{DTypeCode, Program, Source, cuda_struct, source};
use crate::ops::arguments::{Arguments, LIST_WINDOW, Matrix};

const VECTOR_BYTES: usize = 16;

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct ScaledMatrix {
        pub values: Matrix,
        pub scales: Matrix,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub matrix: ScaledMatrix,
    pub dtype: DType,
    pub columns: usize,
}

impl Operand {
    pub fn new(
        arguments: Arguments<'_>,
        name: &str,
        values: View<'_, Cuda>,
        scales: Option<View<'_, Cuda>>,
    ) -> Result<Self> {
        let matrix = ScaledMatrix {
            values: arguments.matrix(name, values)?,
            scales: arguments.optional(name, scales)?,
        };
        Ok(Self { matrix, dtype: values.dtype(), columns: values.shape()[1] })
    }

    pub fn has_scales(&self) -> bool {
        self.matrix.scales.data != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packets {
    /// Of the inputs and the output. `None` looks them up at run time, for single elements at any stride.
    pub dtypes: Option<[DType; 2]>,
    /// Elements in a packet.
    pub width: usize,
    /// Whether bits are moved untouched.
    pub copy: bool,
}

impl Packets {
    /// The packets of a chunk that a lane takes, in most kernels.
    pub const DEPTH: usize = 4;
    const ELEMENTS: Self = Self { dtypes: None, width: 1, copy: false };

    /// The function `entry` of `file`, which includes permute/rows.cuh and gives a lane `depth` packets.
    pub fn program(self, file: Source, entry: &'static CStr, depth: usize) -> Program {
        Program::new(file, entry)
            .headers(&[source!("permute/rows.cuh")])
            .set("IN", self.dtypes.map(|[input, _]| input))
            .set("OUT", self.dtypes.map(|[_, output]| output))
            .set("WIDTH", self.width)
            .set("DEPTH", depth)
            .expect("LIST_WINDOW", LIST_WINDOW)
            .expect("SCALE_BLOCK", SCALE_BLOCK)
    }

    /// The chunks in a row of this many `columns`, where a lane takes `depth` packets.
    pub fn chunks(self, depth: usize, columns: usize) -> usize {
        columns.div_ceil(32 * depth * self.width)
    }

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

    /// For arithmetic on floats of one width.
    pub(super) fn choose(inputs: &[Operand], output: Operand) -> Self {
        let (input, all) = (inputs[0], || inputs.iter().chain([&output]));
        let vectors = Self::vectors(input.dtype, output.dtype);
        let takes_scales = input.dtype.size() == 1 || output.dtype.size() == 1;
        let fits = inputs.iter().all(|other| other.dtype == input.dtype)
            && all()
                .all(|operand| operand.matrix.values.aligned != 0 && (takes_scales || !operand.has_scales()))
            && input.columns.is_multiple_of(vectors.width);
        if fits { vectors } else { Self::ELEMENTS }
    }

    /// For arithmetic that reads and writes `dtype`, in stretches of `columns`. Absent matrices do not count.
    pub fn alike(dtype: DType, matrices: &[Matrix], columns: usize) -> Self {
        let vectors = Self::vectors(dtype, dtype);
        let suits = |matrix: &Matrix| {
            matrix.data == 0 || (matrix.aligned != 0 && matrix.dtype == DTypeCode::of(dtype))
        };
        if matrices.iter().all(suits) && columns.is_multiple_of(vectors.width) {
            vectors
        } else {
            Self::ELEMENTS
        }
    }

    /// For moving bits, in the largest unit that every row starts and ends on. The operands are recounted in it.
    pub(super) fn for_copying(operands: &mut [Operand; 2]) -> Self {
        let (size, row_bytes) = (operands[0].dtype.size(), operands[0].columns * operands[0].dtype.size());
        let matrices = operands.map(|operand| operand.matrix.values);
        if matrices.iter().any(|matrix| matrix.column_stride != size as i64) {
            return Self::copies(size);
        }
        let offsets = matrices.map(|matrix| matrix.data as usize | matrix.row_stride as usize);
        let unit = 1 << (VECTOR_BYTES | row_bytes | offsets[0] | offsets[1]).trailing_zeros();
        let packets = Self::copies(unit);
        for operand in operands {
            operand.matrix.values.column_stride = unit as i64;
            operand.columns = row_bytes / unit * packets.width;
        }
        packets
    }

    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        let floats = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2];
        let vectors = floats.into_iter().flat_map(|input| floats.map(|output| Self::vectors(input, output)));
        vectors.chain([1, 2, 4, 8, 16].map(Self::copies)).chain([Self::ELEMENTS]).collect()
    }

    /// Those that [`alike`](Self::alike) gives.
    #[cfg(test)]
    pub fn all_alike() -> impl Iterator<Item = Self> {
        let vectors = [DType::F32, DType::F16, DType::BF16].map(|dtype| Self::vectors(dtype, dtype));
        vectors.into_iter().chain([Self::ELEMENTS])
    }
}
