//! MXFP4 in safetensors: a tensor of codes and one of scales, which are already laid out as we hold them.

use moe_core::internal::Format;
use moe_core::{DType, Result};

use super::{Expected, Storage};
use crate::container::{BlockTensors, Encoding, StoredTensor};

pub(super) fn codes_name(name: &str) -> String {
    format!("{name}_blocks")
}

/// Both tensors are `[outputs, inputs]`, even in a family whose dense weights are transposed.
pub(super) fn take(
    block: &mut BlockTensors,
    name: &str,
    expected: Expected,
) -> Result<(StoredTensor, Storage)> {
    let (codes, scales) = (block.take(&codes_name(name))?, block.take(&format!("{name}_scales"))?);
    let is_bytes =
        |tensor: &StoredTensor| matches!(tensor.encoding, Encoding::Plain(DType::U8) | Encoding::E8M0);
    if let Some(other) = [&codes, &scales].into_iter().find(|tensor| !is_bytes(tensor)) {
        return Err(other.wrong_type("u8"));
    }
    let ([matrices, rows, columns], length) = (expected.shape, Format::Mxfp4.block());
    if !columns.is_multiple_of(length) {
        return Err(codes.wrong(&format!("has blocks of {length}, but the config implies rows of {columns}")));
    }
    codes.expect_shape(&[matrices, rows, columns / length, Format::Mxfp4.code_bytes()])?;
    scales.expect_shape(&[matrices, rows, columns / length])?;
    Ok((codes, Storage::Mxfp4 { scales }))
}
