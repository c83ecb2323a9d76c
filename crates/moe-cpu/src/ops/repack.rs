//! Moving quantised weights into their [interleaved](crate::formats::interleaved) layout, and back.

use moe_core::contract::{RepackRequest, UnpackRequest};
use moe_core::internal::Format;
use moe_core::{Packed, Result};
use rayon::prelude::*;

use crate::formats::interleaved::{PANEL, Plane};
use crate::matrix::{Matrix, elements, elements_mut};
use crate::{Cpu, unsupported};

pub(super) fn repacked_bytes(cpu: &Cpu, weights: Packed<'_, Cpu>) -> Option<usize> {
    let [_, rows, columns] = weights.stored_shape();
    let planes =
        Plane::if_suited(Format::of(weights.packing()), [rows, columns]).filter(|_| cpu.interleaves)?;
    Some(rows * (planes[0].row_bytes + planes[1].row_bytes))
}

pub(super) fn repack(cpu: &Cpu, request: RepackRequest<'_, Cpu>) -> Result<()> {
    let RepackRequest { out, weights, .. } = request;
    let bytes = repacked_bytes(cpu, weights).ok_or_else(|| unsupported("repack", "these weights"))?;
    let [_, rows, columns] = weights.stored_shape();
    let planes = Plane::both(Format::of(weights.packing()), columns);
    elements_mut::<u8>(out).par_chunks_mut(bytes).enumerate().try_for_each(|(index, matrix)| {
        let parts = <[_; 2]>::from(matrix.split_at_mut(rows * planes[0].row_bytes));
        for ((plane, to), from) in planes.into_iter().zip(parts).zip([weights.codes(), weights.scales()]) {
            let from = Matrix::new(from.select(index)?);
            to.par_chunks_mut(PANEL * plane.row_bytes).enumerate().for_each(|(panel, to)| {
                (0..PANEL).for_each(|row| plane.scatter(from.row_bytes(panel * PANEL + row), row, to));
            });
        }
        Ok(())
    })
}

pub(super) fn unpack(request: UnpackRequest<'_, Cpu>) -> Result<()> {
    let UnpackRequest { codes, scales, weights, .. } = request;
    let [count, rows, columns] = weights.stored_shape();
    let planes = Plane::both(Format::of(weights.packing()), columns);
    for ((plane, to), start) in planes.into_iter().zip([codes, scales]).zip([0, rows * planes[0].row_bytes]) {
        let (first, length) = (to.layout().byte_offset(), rows * plane.row_bytes);
        let matrices = to.into_memory()[first..][..count * length].par_chunks_mut(length);
        matrices.enumerate().try_for_each(|(index, to)| {
            let from = &elements::<u8>(weights.bytes().select(index)?)[start..];
            to.chunks_mut(plane.row_bytes).enumerate().for_each(|(row, to)| plane.gather(from, row, 0, to));
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}
