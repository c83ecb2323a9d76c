//! A layer's memory is its weights and one set of activations: a call copies no weights.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use moe_conformance::internal::{LayerShape, random_tensor};
use moekit::{Cpu, DType, Tensor};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocated_by<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = ALLOCATED.load(Ordering::Relaxed);
    (work(), ALLOCATED.load(Ordering::Relaxed) - before)
}

#[test]
fn a_call_allocates_next_to_nothing() {
    // Inside the pool, because a caller from outside works too and would be a third thread.
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(count_allocations);
}

fn count_allocations() {
    let (cpu, shape) = (Cpu::new(), LayerShape::GRANITE);
    let layer = shape.random_layer(&cpu, DType::BF16, 0).unwrap();
    let x = random_tensor(&cpu, DType::BF16, &[shape.tokens, shape.hidden], 1.0, 0).unwrap();
    let mut y = Tensor::empty(&cpu, DType::BF16, x.shape()).unwrap();

    let (mut workspace, bytes) = allocated_by(|| layer.workspace(shape.tokens, DType::BF16).unwrap());
    let activations = 2 * shape.tokens * shape.top_k * (shape.width + shape.hidden);
    assert!(bytes < activations + activations / 50, "the workspace has {bytes} bytes");
    // Each thread keeps one packing buffer of under 1 MiB. One expert alone has 3 MiB.
    let ((), bytes) =
        allocated_by(|| (0..3).for_each(|_| layer.forward_into(&mut y, &x, &mut workspace).unwrap()));
    assert!(bytes < 2 << 20, "three calls allocated {bytes} bytes");
}
