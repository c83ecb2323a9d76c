//! Any layout, and any chain of changes to it. A view that is accepted must hold what it promises.

#![no_main]

use std::collections::HashSet;

use arbitrary::Arbitrary;
use moekit::{Cpu, DType, Layout, View, ViewMut, convert};

const BYTES: usize = 512;

/// Mostly small, because few large numbers make a view.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Number {
    Tiny(u8),
    Small(u8),
    NearPower(u8, i8),
    Any(usize),
}

impl Number {
    fn get(self) -> usize {
        match self {
            Self::Tiny(number) => usize::from(number % 5),
            Self::Small(number) => number.into(),
            Self::NearPower(power, distance) => {
                (1usize << (power % 64)).wrapping_add_signed(isize::from(distance % 3))
            }
            Self::Any(number) => number,
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Change {
    Transpose(Number, Number),
    Narrow(Number, Number, Number),
    Select(Number),
    Reshape(Vec<Number>),
    Broadcast(Vec<Number>),
}

#[derive(Arbitrary, Debug)]
struct Input {
    dtype: u8,
    start: u8,
    shape: Vec<Number>,
    strides: Option<(Vec<Number>, Number)>,
    changes: Vec<Change>,
}

fn numbers(all: &[Number]) -> Vec<usize> {
    all.iter().map(|number| number.get()).collect()
}

/// The byte offset of each element in row-major order, unless there are too many.
fn offsets(layout: &Layout) -> Option<Vec<usize>> {
    let spread = |starts: Vec<usize>, (&extent, &stride): (&usize, &usize)| {
        let step = stride * layout.dtype().size();
        starts.into_iter().flat_map(|start| (0..extent).map(move |index| start + index * step)).collect()
    };
    match layout.element_count() {
        0 => Some(Vec::new()),
        1..=1024 => {
            Some(layout.shape().iter().zip(layout.strides()).fold(vec![layout.byte_offset()], spread))
        }
        _ => None,
    }
}

fn apply<'a>(view: View<'a, Cpu>, change: &Change) -> moekit::Result<View<'a, Cpu>> {
    match change {
        Change::Transpose(first, second) => view.transpose(first.get(), second.get()),
        Change::Narrow(axis, start, length) => view.narrow(axis.get(), start.get(), length.get()),
        Change::Select(index) => view.select(index.get()),
        Change::Reshape(shape) => view.reshape(&numbers(shape)),
        Change::Broadcast(shape) => view.broadcast(&numbers(shape)),
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let dtype = [DType::U8, DType::BF16, DType::F32, DType::I64][usize::from(input.dtype % 4)];
    let layout = match &input.strides {
        Some((strides, offset)) => {
            Layout::strided(dtype, &numbers(&input.shape), &numbers(strides), offset.get())
        }
        None => Layout::contiguous(dtype, &numbers(&input.shape)),
    };
    let Ok(layout) = layout else { return };
    let mut bytes: Vec<u8> = (0..BYTES).map(|index| (index * 7 + index / 256) as u8).collect();
    let memory = &mut bytes[usize::from(input.start % 9)..];
    if ViewMut::<Cpu>::new(memory, layout).is_ok() {
        let all = offsets(&layout).expect("distinct elements cannot outnumber the bytes");
        assert_eq!(all.iter().collect::<HashSet<_>>().len(), all.len(), "{layout:?} overlaps");
    }

    let Ok(mut view) = View::<Cpu>::new(memory, layout) else { return };
    for change in &input.changes {
        let Ok(changed) = apply(view, change) else { continue };
        View::<Cpu>::new(memory, *changed.layout()).expect("a changed view is still in bounds");
        if let Change::Reshape(_) = change {
            assert_eq!(offsets(changed.layout()), offsets(view.layout()));
        }
        view = changed;
    }
    if let Some(all) = offsets(view.layout()) {
        let expected: Vec<u8> =
            all.into_iter().flat_map(|offset| &memory[offset..][..dtype.size()]).copied().collect();
        match convert(&Cpu::new(), view, dtype) {
            Ok(copy) => assert_eq!(copy.to_bytes().unwrap(), expected),
            // No element, but an axis so long that row-major strides would overflow.
            Err(error) => assert!(expected.is_empty() && error.to_string().contains("address space")),
        }
    }
});
