//! The views and the pattern of a sparse request, as kernels take them.

use std::ops::Range;

use moe_core::{Layout, Result, View, ViewMut};
use moe_sparse::contract::Index;

use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::memory::CACHE_LINE;
use crate::simd::prefetch;

/// The matrices of a view of four axes.
#[derive(Clone, Copy)]
pub(super) struct Stack<M> {
    first: M,
    pub counts: [usize; 2],
    strides: [usize; 2],
}

impl<M> Stack<M> {
    fn over(first: M, layout: &Layout) -> Self {
        let (shape, strides) = (layout.shape(), layout.strides());
        Self { first, counts: [shape[0], shape[1]], strides: [strides[0], strides[1]] }
    }

    /// The number of matrices.
    pub fn count(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    /// The elements from one matrix to the next along the second axis.
    pub fn inner_stride(&self) -> usize {
        self.strides[1]
    }

    #[inline(always)]
    fn offset(&self, outer: usize, inner: usize) -> usize {
        assert!(outer < self.counts[0] && inner < self.counts[1]);
        outer * self.strides[0] + inner * self.strides[1]
    }
}

macro_rules! stack_of {
    ($($matrix:ident from $view:ident),*) => {$(
        impl<'a> Stack<$matrix<'a>> {
            #[inline(always)]
            pub fn at(&self, outer: usize, inner: usize) -> $matrix<'a> {
                // SAFETY: `offset` checks that this is one of the view's matrices.
                unsafe { self.first.shifted(self.offset(outer, inner)) }
            }

            /// Counting through both leading axes.
            pub fn nth(&self, index: usize) -> $matrix<'a> {
                self.at(index / self.counts[1], index % self.counts[1])
            }
        }

        impl<'a> From<$view<'a, Cpu>> for Stack<$matrix<'a>> {
            fn from(view: $view<'a, Cpu>) -> Self {
                let layout = *view.layout();
                Self::over($matrix::new(view), &layout)
            }
        }
    )*};
}

stack_of!(Matrix from View, MatrixMut from ViewMut);

/// CSR's values, `[B, entries, 1, 1]`, as `[B, 1, 1, entries]`: a row's entries are then adjacent.
pub(super) fn along_rows(values: View<'_, Cpu>) -> Result<Stack<Matrix<'_>>> {
    Ok(values.transpose(1, 3)?.into())
}

/// See [`along_rows`].
pub(super) fn along_rows_mut(values: ViewMut<'_, Cpu>) -> Result<Stack<MatrixMut<'_>>> {
    Ok(values.transpose(1, 3)?.into())
}

/// An [`Index`] on the host.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    pub block: usize,
    pub heads: usize,
    pub rows: usize,
    offsets: &'a [i32],
    pub columns: &'a [i32],
}

impl<'a> Lines<'a> {
    pub fn new(index: Index<'a, Cpu>) -> Self {
        let Index { block, heads, rows, offsets, columns, .. } = index;
        Self { block, heads, rows, offsets: indices(offsets), columns: indices(columns) }
    }

    pub fn count(&self) -> usize {
        self.heads * self.rows
    }

    #[inline(always)]
    pub fn entries(&self, line: usize) -> Range<usize> {
        self.offsets[line] as usize..self.offsets[line + 1] as usize
    }

    /// Those of a run of lines.
    pub fn entries_of(&self, run: &Range<usize>) -> Range<usize> {
        self.offsets[run.start] as usize..self.offsets[run.end] as usize
    }

    /// Lines that take turns read their columns in more streams than the hardware can follow.
    pub fn prefetch_columns(&self, run: &Range<usize>) {
        self.columns[self.entries_of(run)]
            .chunks(CACHE_LINE / 4)
            .for_each(|line| prefetch(line.as_ptr().cast()));
    }

    /// Cuts the lines into runs of up to `most`, with few enough entries to keep all threads busy.
    pub fn runs(&self, most: usize) -> Vec<Range<usize>> {
        let share = (self.columns.len() / (8 * rayon::current_num_threads())).max(256);
        let mut runs: Vec<Range<usize>> = Vec::new();
        for line in 0..self.count() {
            match runs.last_mut() {
                Some(run) if run.len() < most && self.entries_of(&(run.start..line + 1)).len() <= share => {
                    run.end += 1;
                }
                _ => runs.push(line..line + 1),
            }
        }
        runs
    }
}
