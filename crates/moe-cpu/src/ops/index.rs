//! The small ops around a plan: sorting, counting and moving single values.

use moe_core::contract::{IndexOps, IntegerRequest, ReplicateRequest, SortRequest, TakeRequest};
use moe_core::{DType, Layout, Result, ViewMut};

use crate::matrix::{Matrix, MatrixMut, indices, row_ranges};
use crate::memory::zeroed;
use crate::parallel::for_each_range;
use crate::simd::{Portable, with_simd};
use crate::{Cpu, unsupported};

/// The elements converted at a time.
const CHUNK: usize = 512;
const DIGIT_BITS: u32 = 8;

/// Calls `body(column, values)` for chunks that cover a row of integers, in order.
fn for_each_chunk(x: &Matrix<'_>, row: usize, mut body: impl FnMut(usize, &mut [i64])) {
    let mut buffer = [0; CHUNK];
    for column in (0..x.columns()).step_by(CHUNK) {
        let values = &mut buffer[..CHUNK.min(x.columns() - column)];
        x.read_integers(row, column, values);
        body(column, values);
    }
}

/// Sets each row of the output to that of the input through a function, which `for_row` makes afresh for each.
fn map_rows<F: FnMut(i64) -> i64>(request: IntegerRequest<'_, Cpu>, for_row: impl Fn() -> F + Sync) {
    let (out, x) = (MatrixMut::new(request.out), Matrix::new(request.x));
    for_each_range(x.rows(), 8 * x.columns(), |rows| {
        for row in rows {
            let mut function = for_row();
            for_each_chunk(&x, row, |column, values| {
                values.iter_mut().for_each(|value| *value = function(*value));
                // SAFETY: each row is in one range, and so has one thread.
                unsafe { out.write_integers(row, column, values) };
            });
        }
    });
}

/// Contiguous scratch of `[2, N]` i64 as its two rows: keys, and their positions.
fn keys_and_positions<'a>(view: &'a mut ViewMut<'_, Cpu>) -> (&'a mut [i64], &'a mut [i64]) {
    let length = view.shape()[1];
    bytemuck::cast_slice_mut(&mut view.view_mut().into_memory()[..16 * length]).split_at_mut(length)
}

impl IndexOps for Cpu {
    fn sort_scratch(&self, _dtype: DType, length: usize) -> Result<Vec<Layout>> {
        Ok(vec![Layout::contiguous(DType::I64, &[2, length])?; 2])
    }

    /// A radix sort from the lowest digit up.
    fn sort(&self, request: SortRequest<'_, Self>) -> Result<()> {
        let SortRequest { sorted, positions, keys, bits, mut scratch, .. } = request;
        let [first, second] = scratch.as_mut_slice() else { return Err(unsupported("sort", "this scratch")) };
        let (mut from, mut to) = (keys_and_positions(first), keys_and_positions(second));
        Matrix::new(keys).read_integers(0, 0, from.0);
        from.1.iter_mut().zip(0..).for_each(|(slot, position)| *slot = position);

        let sign = 1 << (8 * keys.dtype().size() - 1);
        for shift in (0..bits).step_by(DIGIT_BITS as usize) {
            let mask = (1 << DIGIT_BITS.min(bits - shift)) - 1;
            let digit = |key: i64| (((key ^ sign) >> shift) & mask) as usize;
            let mut next = [0; 1 << DIGIT_BITS];
            from.0.iter().for_each(|&key| next[digit(key)] += 1);
            if next.contains(&from.0.len()) {
                continue;
            }
            next.iter_mut().fold(0, |start, slot| start + std::mem::replace(slot, start));
            for (&key, &position) in from.0.iter().zip(&*from.1) {
                let slot = &mut next[digit(key)];
                (to.0[*slot], to.1[*slot]) = (key, position);
                *slot += 1;
            }
            (from, to) = (to, from);
        }
        // SAFETY: there is only this thread.
        unsafe {
            MatrixMut::new(sorted).write_integers(0, 0, from.0);
            MatrixMut::new(positions).write_integers(0, 0, from.1);
        }
        Ok(())
    }

    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()> {
        let (out, x) = (MatrixMut::new(request.out), Matrix::new(request.x));
        let mut counts = zeroed::<i64>(out.columns())?;
        for row in 0..x.rows() {
            counts.fill(0);
            for_each_chunk(&x, row, |_, values| {
                // A negative value becomes one far too large.
                values.iter().for_each(|&value| {
                    counts.get_mut(value as usize).into_iter().for_each(|count| *count += 1)
                });
            });
            // SAFETY: there is only this thread.
            unsafe { out.write_integers(row, 0, &counts) };
        }
        Ok(())
    }

    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        map_rows(request, || {
            let mut sum = 0i64;
            move |value| {
                let before = sum;
                sum = sum.wrapping_add(value);
                if inclusive { sum } else { before }
            }
        });
        Ok(())
    }

    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        map_rows(request, || {
            |value: i64| value.wrapping_add((multiple - value.rem_euclid(multiple)) % multiple)
        });
        Ok(())
    }

    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()> {
        let (out, x, indices) =
            (MatrixMut::new(request.out), Matrix::new(request.x), indices(request.indices));
        for_each_range(indices.len(), 16, |elements| {
            for element in elements {
                let index = usize::try_from(indices[element]);
                let value = [index.map_or(0, |index| x.integer(index / x.columns(), index % x.columns()))];
                // SAFETY: each element is in one range, and so has one thread.
                unsafe { out.write_integers(element / out.columns(), element % out.columns(), &value) };
            }
        });
        Ok(())
    }

    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let (out, x, groups) =
            (MatrixMut::new(request.out), Matrix::new(request.x), row_ranges(request.groups));
        for_each_range(x.rows(), out.columns() * x.dtype().size(), |rows| {
            for row in rows {
                // SAFETY: each row is in one range, and so has one thread.
                unsafe {
                    let mut end = 0;
                    for_each_chunk(&x, row, |first, values| {
                        for (columns, &value) in groups[first..].iter().zip(&*values) {
                            out.fill(row, end..columns.start, 0);
                            out.fill(row, columns.clone(), value);
                            end = columns.end;
                        }
                    });
                    out.fill(row, end..out.columns(), 0);
                }
            }
        });
        Ok(())
    }

    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let (out, x, groups) =
            (MatrixMut::new(request.out), Matrix::new(request.x), row_ranges(request.groups));
        for_each_range(x.rows() * groups.len(), 4 * x.columns() / groups.len().max(1), |sums| {
            for (row, group) in sums.map(|sum| (sum / groups.len(), sum % groups.len())) {
                let (columns, mut partial) = (groups[group].clone(), [0.0; CHUNK]);
                with_simd!(self, |simd| for column in columns.clone().step_by(CHUNK) {
                    x.merge(
                        simd,
                        row,
                        column,
                        &mut partial[..CHUNK.min(columns.end - column)],
                        |sum, value| sum + value,
                    );
                });
                // SAFETY: each sum is in one range, and so has one thread.
                unsafe { out.write(Portable, row, group, &[crate::simd::floats::sum(&mut partial)]) };
            }
        });
        Ok(())
    }
}
