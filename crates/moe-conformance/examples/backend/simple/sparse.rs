//! The sparse ops, element by element.

use moe_core::*;
use moe_cpu::{Cpu, array, reference};
use moe_sparse::contract::*;
use ndarray::{Array1, Array4, s};

use super::host::*;

pub fn read<B: Host>(view: View<'_, B>) -> Array4<f32> {
    let values = match view.dtype() {
        DType::U8 => integers(view).into_iter().map(|flag| flag as f32).collect(),
        _ => convert(&Cpu::new(), on_cpu(view), DType::F32).unwrap().to_vec().unwrap(),
    };
    Array4::from_shape_vec(shape_of(view), values).unwrap()
}

/// Without repeating what is broadcast.
fn read_once<B: Host>(mut view: View<'_, B>) -> Array4<f32> {
    for axis in 0..4 {
        if view.layout().strides()[axis] == 0 {
            view = view.narrow(axis, 0, view.shape()[axis].min(1)).unwrap();
        }
    }
    read(view)
}

fn shape_of<B: Host>(view: View<'_, B>) -> [usize; 4] {
    view.shape().try_into().unwrap()
}

/// Stores what `fill` makes of an array of zeros.
pub fn write<B: Host>(out: &mut ViewMut<'_, B>, fill: impl FnOnce(&mut Array4<f32>)) -> Result<()> {
    let mut values = Array4::zeros(shape_of(out.view()));
    fill(&mut values);
    convert_into(&Cpu::new(), on_cpu_mut(out.view_mut()), array::view(&values)?)
}

/// The index of each stored element among the values, and in a dense tensor.
fn places<B: Host>(index: Index<'_, B>, batches: usize) -> Vec<([usize; 4], [usize; 4])> {
    let (lines, columns, block) = (integers(index.lines), integers(index.columns), index.block);
    let place = |(batch, entry, row, column): (usize, usize, usize, usize)| {
        let (line, first) = (lines[entry] as usize, columns[entry] as usize * block);
        (
            [batch, entry, row, column],
            [batch, line / index.rows, line % index.rows * block + row, first + column],
        )
    };
    ndarray::indices((batches, lines.len(), block, block)).into_iter().map(place).collect()
}

/// As one matrix with the rows of all batches and heads.
fn rows<B: Host>(elements: &[([usize; 4], [usize; 4])], index: Index<'_, B>) -> Vec<[usize; 2]> {
    let place = |[batch, head, row, column]: [usize; 4]| {
        [(batch * index.heads + head) * index.rows * index.block + row, column]
    };
    elements.iter().map(|(_, dense)| place(*dense)).collect()
}

pub fn sampled_matmul<B: Host>(request: &mut SampledMatmulRequest<'_, B>) -> Result<()> {
    let (left, right) = (read(request.left), read_once(request.right));
    let right = right.broadcast(shape_of(request.right)).unwrap();
    write(&mut request.out, |out| {
        for (own, [batch, head, row, column]) in places(request.index, left.dim().0) {
            out[own] = left.slice(s![batch, head, row, ..]).dot(&right.slice(s![batch, head, column, ..]));
        }
    })
}

pub fn sparse_matmul<B: Host>(request: &mut SparseMatmulRequest<'_, B>) -> Result<()> {
    let (values, x) = (read(request.values), read_once(request.x));
    let x = x.broadcast(shape_of(request.x)).unwrap();
    let sources = request.sources.map(integers);
    write(&mut request.out, |out| {
        for (mut own, [batch, head, row, column]) in places(request.index, x.dim().0) {
            own[1] = sources.as_ref().map_or(own[1], |sources| sources[own[1]] as usize);
            out.slice_mut(s![batch, head, row, ..])
                .scaled_add(values[own], &x.slice(s![batch, head, column, ..]));
        }
    })
}

pub fn sparse_softmax<B: Host>(request: &mut SoftmaxRequest<'_, B>) -> Result<()> {
    let (x, index) = (read(request.x), request.index);
    let elements = places(index, x.dim().0);
    let exponent = |&(own, [.., row, column]): &([usize; 4], [usize; 4])| match request.causal && column > row
    {
        true => f64::NEG_INFINITY,
        false => f64::from(x[own]) * f64::from(request.scale),
    };
    let exponents = Array1::from_iter(elements.iter().map(exponent));
    let shares = reference::sparse::softmax(exponents.view(), &rows(&elements, index))?;
    write(&mut request.out, |out| {
        elements.iter().zip(shares).for_each(|((own, _), share)| out[*own] = share as f32)
    })
}

pub fn sparse_softmax_backward<B: Host>(request: &mut SoftmaxBackwardRequest<'_, B>) -> Result<()> {
    let elements = places(request.index, request.out.shape()[0]);
    let [gradient, shares] = [request.gradient, request.probabilities]
        .map(read)
        .map(|all| Array1::from_iter(elements.iter().map(|(own, _)| all[*own])));
    let results =
        reference::sparse::softmax_backward(gradient.view(), shares.view(), &rows(&elements, request.index))?;
    write(&mut request.out, |out| {
        elements.iter().zip(results).for_each(|((own, _), result)| out[*own] = request.scale * result)
    })
}

pub fn move_entries<B: Host>(request: &mut MoveRequest<'_, B>) -> Result<()> {
    let (x, out) = (read(request.x), &mut request.out);
    match request.movement {
        Movement::Expand(index) => write(out, |out| {
            places(index, x.dim().0).into_iter().for_each(|(own, dense)| out[dense] = x[own])
        }),
        Movement::Sample(index) => write(out, |out| {
            places(index, x.dim().0).into_iter().for_each(|(own, dense)| out[own] = x[dense])
        }),
        Movement::Reorder(sources) => {
            let sources = Vec::from_iter(integers(sources).into_iter().map(|source| source as usize));
            write(out, |out| *out = x.select(ndarray::Axis(1), &sources))
        }
        _ => Err(unsupported("move_entries", "this movement")),
    }
}

pub fn elementwise<B: Host>(request: &mut ElementwiseRequest<'_, B>) -> Result<()> {
    let x = read(request.x);
    let results = match request.operation {
        Operation::Add(other) => x + read(other),
        Operation::Multiply(other) => x * read(other),
        Operation::Scale(factor) => x * factor,
        Operation::Keep(mask, fill) => ndarray::Zip::from(&x)
            .and(&read(mask))
            .map_collect(|&x, &flag| if flag == 0.0 { fill } else { x }),
        _ => return Err(unsupported("elementwise", "this operation")),
    };
    write(&mut request.out, |out| *out = results)
}
