//! Integers of 4 or 8 bits in safetensors, with a scale and perhaps a zero point for each group of inputs.
//!
//! With act-order, a tensor of indices assigns inputs to groups. We sort the columns by group, so that each block in
//! memory has one scale.

use moe_core::Result;
use moe_core::internal::Format;

use super::shuffle::{pack, transpose, unpack};
use super::{Expected, Planes, sibling};
use crate::container::{BlockTensors, Encoding, StoredTensor};

/// Where in a word AWQ keeps each of eight consecutive outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How the tensors of a matrix of `N` outputs and `K` inputs lie, with `G` groups, and `P` codes in an i32 word.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IntegerLayout {
    /// Codes `[K / P, N]`, zero points `[G, N / P]` and scales `[G, N]`. Version 1 stores zero points less one.
    Gptq { is_v1: bool },
    /// Codes `[K, N / P]`, and the rest as GPTQ version 2. Words are in the order of [`AWQ_NIBBLES`].
    Awq,
    /// compressed-tensors: codes `[N, K / P]`, scales `[N, G]`, and zero points `[N / P, G]` or as i8 `[N, G]`.
    PackedRows,
    /// The same, with the codes as i8 `[N, K]`.
    SignedBytes,
}

/// The weights that share a scale.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Group {
    Matrix,
    Row,
    Columns(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct IntegerScheme {
    pub layout: IntegerLayout,
    /// 4 or 8.
    pub bits: usize,
    pub group: Group,
    /// If not, they are still used where a file has them. So are the indices.
    pub needs_zero_points: bool,
    pub needs_group_indices: bool,
}

impl IntegerLayout {
    pub(super) fn name_of_codes(self, name: &str) -> String {
        match self {
            Self::Gptq { .. } | Self::Awq => sibling(name, "qweight"),
            Self::PackedRows => format!("{name}_packed"),
            Self::SignedBytes => name.into(),
        }
    }

    /// Whether the scales and the zero points have a row for each group rather than for each output.
    fn has_groups_first(self) -> bool {
        matches!(self, Self::Gptq { .. } | Self::Awq)
    }
}

impl IntegerScheme {
    fn group_size(self, columns: usize) -> usize {
        if let Group::Columns(size) = self.group { size.min(columns) } else { columns }
    }

    /// The format with the longest blocks that divide both a group and a row.
    pub(super) fn format(self, columns: usize) -> Format {
        let [long, short] =
            if self.bits == 4 { [Format::Int4, Format::Int4G32] } else { [Format::Int8, Format::Int8G32] };
        let fits = [columns, self.group_size(columns)].iter().all(|size| size.is_multiple_of(long.block()));
        if fits { long } else { short }
    }

    /// The unsigned code of a signed zero.
    fn midpoint(self) -> u8 {
        1 << (self.bits - 1)
    }
}

/// The tensors that go with the codes.
#[derive(Clone)]
pub(crate) struct Groups {
    scheme: IntegerScheme,
    shape: [usize; 3],
    /// For errors about the values of the codes.
    codes: StoredTensor,
    scales: StoredTensor,
    zero_points: Option<StoredTensor>,
    indices: Option<StoredTensor>,
    /// compressed-tensors' record of the shape before packing.
    original_shape: Option<StoredTensor>,
}

/// A matrix's columns, sorted by group.
pub(super) struct SortedColumns {
    /// The input of each, unless they are in order.
    pub order: Option<Vec<usize>>,
    /// The group of each block of them.
    groups: Vec<usize>,
}

impl Groups {
    /// Checks the `codes` of the weights called `name`, and takes the other tensors from `tensors`.
    pub(super) fn take(
        tensors: &mut BlockTensors,
        name: &str,
        codes: &StoredTensor,
        expected: Expected,
        scheme: IntegerScheme,
    ) -> Result<Self> {
        let (IntegerScheme { layout, bits, .. }, shape @ [_, rows, columns]) = (scheme, expected.shape);
        if expected.is_transposed {
            return Err(codes.unsupported("has integers as [inputs, outputs], which is not supported"));
        }
        let (format, size, per_word) = (scheme.format(columns), scheme.group_size(columns), 32 / bits);
        expected.check_blocks(codes, format)?;
        if !size.is_multiple_of(format.block()) {
            let cause = format!("has groups of {size}, expected a multiple of {}", format.block());
            return Err(codes.unsupported(&cause));
        }
        let (encoding, stored) = match layout {
            IntegerLayout::Gptq { .. } => (Encoding::I32, [columns / per_word, rows]),
            IntegerLayout::Awq => (Encoding::I32, [columns, rows.div_ceil(per_word)]),
            IntegerLayout::PackedRows => (Encoding::I32, [rows, columns / per_word]),
            IntegerLayout::SignedBytes => (Encoding::I8, [rows, columns]),
        };
        codes.expect_encoding(&[encoding])?;
        expected.check_each(codes, stored)?;

        let [scales, zero_points, indices] = match layout.has_groups_first() {
            true => ["scales", "qzeros", "g_idx"].map(|other| sibling(name, other)),
            false => ["scale", "zero_point", "g_idx"].map(|suffix| format!("{name}_{suffix}")),
        };
        let scales = tensors.take(&scales)?;
        let mut take = |name: &str, is_needed: bool| {
            (is_needed || tensors.contains(name)).then(|| tensors.take(name)).transpose()
        };
        let zero_points = take(&zero_points, scheme.needs_zero_points)?;
        let indices = take(&indices, scheme.needs_group_indices)?;
        let original_shape = take(&format!("{name}_shape"), false)?;
        let groups =
            Self { scheme, shape, codes: codes.clone(), scales, zero_points, indices, original_shape };

        let [outputs, count] = groups.grid();
        let each = |outputs| if layout.has_groups_first() { [count, outputs] } else { [outputs, count] };
        groups.scales.expect_dense()?;
        expected.check_each(&groups.scales, each(outputs))?;
        match &groups.zero_points {
            None => {}
            Some(signed) if signed.encoding == Encoding::I8 && !layout.has_groups_first() => {
                expected.check_each(signed, each(outputs))?;
            }
            Some(packed) => {
                packed.expect_encoding(&[Encoding::I32])?;
                expected.check_each(packed, each(outputs.div_ceil(per_word)))?;
            }
        }
        if let Some(indices) = &groups.indices {
            indices.expect_encoding(&[Encoding::I32, Encoding::I64])?;
            expected.check_each(indices, [1, columns])?;
        }
        Ok(groups)
    }

    pub(super) fn format(&self) -> Format {
        self.scheme.format(self.shape[2])
    }

    pub(super) fn stored_bytes(&self) -> usize {
        let others = self.zero_points.iter().chain(&self.indices);
        others.chain([&self.scales]).map(|tensor| tensor.bytes.len()).sum()
    }

    /// The outputs that have scales of their own, and the groups of each.
    fn grid(&self) -> [usize; 2] {
        let [_, rows, columns] = self.shape;
        let outputs = if self.scheme.group == Group::Matrix { 1 } else { rows };
        [outputs, columns.div_ceil(self.scheme.group_size(columns))]
    }

    pub(super) fn sorted_columns(&self, index: usize) -> Result<SortedColumns> {
        let ([matrices, _, columns], block, [_, count]) = (self.shape, self.format().block(), self.grid());
        let Some(stored) = &self.indices else {
            let groups = (0..columns).step_by(block).map(|column| column / self.scheme.group_size(columns));
            return Ok(SortedColumns { order: None, groups: groups.collect() });
        };
        let indices = stored.integers(index, matrices)?;
        if let Some(column) = indices.iter().position(|group| !(0..count as i64).contains(group)) {
            let group = indices[column];
            return Err(
                stored.wrong(&format!("has the group {group} at {column}, expected one in 0..{count}"))
            );
        }
        let mut order = Vec::from_iter(0..columns);
        order.sort_by_key(|&column| indices[column]);
        let group_of = |own: &[usize]| match indices[own[0]] {
            group if group == indices[own[block - 1]] => Ok(group as usize),
            group => {
                Err(stored.wrong(&format!("gives the group {group} a size that is no multiple of {block}")))
            }
        };
        let groups = order.chunks(block).map(group_of).collect::<Result<_>>()?;
        Ok(SortedColumns { order: (!indices.is_sorted()).then_some(order), groups })
    }

    /// Matrix number `index`, whose stored codes are `codes`, with its columns sorted by group.
    pub(super) fn read(&self, codes: &[u8], index: usize) -> Result<Planes> {
        let (IntegerScheme { layout, bits, .. }, [matrices, rows, columns]) = (self.scheme, self.shape);
        self.check_original_shape()?;
        let SortedColumns { order, groups } = self.sorted_columns(index)?;
        let mut codes = match layout {
            IntegerLayout::Gptq { .. } => transpose(codes.as_chunks::<4>().0, rows).into_flattened(),
            IntegerLayout::Awq => pack(self.unpack_outputs(codes, columns), bits),
            IntegerLayout::PackedRows => codes.to_vec(),
            IntegerLayout::SignedBytes => pack(self.unsigned(codes, &self.codes)?, bits),
        };
        if let Some(order) = order {
            let unsorted = unpack(&codes, bits);
            let sorted = unsorted.chunks(columns).flat_map(|row| order.iter().map(|&column| row[column]));
            codes = pack(sorted.collect(), bits);
        }

        let ([outputs, count], zero_points) = (self.grid(), self.zero_points(index)?);
        let stored = self.scales.floats(index, matrices)?;
        let stored = if layout.has_groups_first() { transpose(&stored, outputs) } else { stored };
        let places = (0..rows).flat_map(|row| groups.iter().map(move |group| row % outputs * count + group));
        let scales = places.flat_map(|place| scale_word(stored[place], zero_points[place])).collect();
        Ok(Planes { codes, scales })
    }

    /// Unsigned, in the shape of [`grid`](Self::grid).
    fn zero_points(&self, index: usize) -> Result<Vec<u8>> {
        let ([outputs, count], bits) = (self.grid(), self.scheme.bits);
        let Some(stored) = &self.zero_points else {
            return Ok(vec![self.scheme.midpoint(); outputs * count]);
        };
        let bytes = stored.map(index, self.shape[0])?;
        if stored.encoding == Encoding::I8 {
            return self.unsigned(&bytes, stored);
        }
        let words = bytes.as_chunks::<4>().0;
        let words = match self.scheme.layout {
            // GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
            IntegerLayout::Gptq { is_v1: true } => {
                let ones = u32::MAX / ((1 << bits) - 1);
                words.iter().map(|&word| u32::from_le_bytes(word).wrapping_add(ones).to_le_bytes()).collect()
            }
            IntegerLayout::Gptq { is_v1: false } | IntegerLayout::Awq => words.to_vec(),
            IntegerLayout::PackedRows | IntegerLayout::SignedBytes => transpose(words, count),
        };
        Ok(self.unpack_outputs(words.as_flattened(), count))
    }

    /// From `count` rows of words that are packed along the outputs, `[outputs, count]` with a byte for each code.
    fn unpack_outputs(&self, words: &[u8], count: usize) -> Vec<u8> {
        let mut codes = unpack(words, self.scheme.bits);
        if self.scheme.layout == IntegerLayout::Awq {
            for word in codes.as_chunks_mut::<8>().0 {
                *word = AWQ_NIBBLES.map(|nibble| word[nibble]);
            }
        }
        // The last word of a row may be padded.
        let mut codes = transpose(&codes, codes.len() / count);
        codes.truncate(self.grid()[0] * count);
        codes
    }

    /// The unsigned codes for these i8 `bytes` of `tensor`.
    fn unsigned(&self, bytes: &[u8], tensor: &StoredTensor) -> Result<Vec<u8>> {
        let (bits, midpoint) = (self.scheme.bits, self.scheme.midpoint());
        let codes: Vec<_> = bytes.iter().map(|byte| byte.wrapping_add(midpoint)).collect();
        match codes.iter().position(|&code| u32::from(code) >> bits != 0) {
            None => Ok(codes),
            Some(at) => {
                Err(tensor.wrong(&format!("has {}, which does not fit {bits} bits", bytes[at] as i8)))
            }
        }
    }

    fn check_original_shape(&self) -> Result<()> {
        let Some(stored) = &self.original_shape else { return Ok(()) };
        let (own, expected) = (stored.integers(0, 1)?, [self.shape[1] as i64, self.shape[2] as i64]);
        match own.ends_with(&expected) {
            true => Ok(()),
            false => Err(stored.wrong(&format!("is not {expected:?}, which the config implies"))),
        }
    }
}

/// `scale` to the 16 significant bits that fit beside a zero point.
pub(super) fn round_scale(scale: f32) -> f32 {
    if scale.is_nan() { f32::NAN } else { f32::from_bits((scale.to_bits() + 0x80) & !0xff) }
}

/// A block's scale and zero point, as the integer formats hold them.
pub(super) fn scale_word(scale: f32, zero_point: u8) -> [u8; 4] {
    (round_scale(scale).to_bits() | u32::from(zero_point)).to_le_bytes()
}
