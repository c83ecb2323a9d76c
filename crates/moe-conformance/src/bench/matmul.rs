//! One projection of a layer, as a grouped matmul on ragged groups.

use moe_core::{Backend, DType, Groups, Result, Tensor, grouped_matmul_into};
use moe_cpu::reference;

use super::data::{download, download_rows, random_ids};
use super::verify::worst_row_error;
use super::{LayerShape, Prepared, random_tensor};

pub(super) fn forward<B: Backend>(
    device: &B,
    shape: LayerShape,
    [inputs, outputs]: [usize; 2],
    dtype: DType,
) -> Result<Prepared> {
    let (rows, experts) = (shape.tokens * shape.top_k, shape.experts);
    let mut sizes = vec![0; experts];
    random_ids(shape.tokens, shape.top_k, experts).into_iter().for_each(|expert| sizes[expert as usize] += 1);
    let groups = Groups::from_sizes(device, &sizes, rows)?;
    let x = random_tensor(device, dtype, &[rows, inputs], 1.0, 0)?;
    let weights = random_tensor(device, dtype, &[experts, outputs, inputs], 1.0, 1)?;
    let mut out = Tensor::empty(device, dtype, &[rows, outputs])?;

    grouped_matmul_into(device, &mut out, &x, &weights, &groups)?;
    let ends = [rows - sizes[experts - 1], rows - 1];
    let last = download(device, weights.view().select(experts - 1)?)?;
    let expected = reference::linear(download_rows(device, x.view(), &ends)?.view(), last.view())?;
    worst_row_error(&download_rows(device, out.view(), &ends)?, &expected, dtype)?;

    let device = device.clone();
    Ok(Prepared {
        flops: 2.0 * (rows * inputs) as f64 * outputs as f64,
        bytes: ((rows * (inputs + outputs) + experts * inputs * outputs) * dtype.size()) as f64,
        run: Box::new(move || grouped_matmul_into(&device, &mut out, &x, &weights, &groups)),
    })
}
