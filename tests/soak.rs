//! Ten thousand calls of a layer, with changing shapes and from several threads, change no bit and leak nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::thread;

use moe_conformance::internal::{LayerShape, random_tensor};
use moekit::DType::{BF16, F16, F32};
use moekit::{Backend, Cpu, Layer, Tensor};

const THREADS: usize = 4;
const CALLS: usize = 10_000;
/// Under eight bytes a call. It leaves room for a queue that had not reached its full length.
const HEAP_GROWTH: isize = 64 << 10;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
/// The count is the whole process's, so tests take turns.
static TURN: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes of the output and, in training, of every gradient.
fn call<B: Backend>(layer: &Layer<B>, x: &Tensor<B>, trains: bool) -> Vec<Vec<u8>> {
    if !trains {
        return vec![layer.forward(x).unwrap().to_bytes().unwrap()];
    }
    let (y, tape) = layer.forward_taped(x).unwrap();
    let gradients = layer.backward(x, x, &tape).unwrap();
    let all = gradients.parameters.iter().map(|(_, gradient)| gradient).chain([&gradients.input, &y]);
    all.map(|tensor| tensor.to_bytes().unwrap()).collect()
}

fn soak<B: Backend>(device: &B, device_bytes: impl Fn() -> u64) {
    let _turn = TURN.lock();
    let layers = [([64, 64, 8, 2], BF16), ([40, 24, 5, 3], F32), ([128, 32, 16, 1], F16)];
    let layers = layers.map(|([hidden, width, experts, top_k], dtype)| {
        LayerShape::new([0, hidden, width, experts, top_k]).random_layer(device, dtype, 0).unwrap()
    });
    let mut cases = Vec::new();
    for (layer, tokens) in
        layers.iter().flat_map(|layer| [0, 1, 2, 7, 16, 33, 130].map(|tokens| (layer, tokens)))
    {
        let x = random_tensor(device, layer.dtype(), &[tokens, layer.experts().hidden()], 1.0, 1).unwrap();
        cases.push((layer, [false, true].map(|trains| call(layer, &x, trains)), x));
    }
    let run = |calls: usize| {
        let work = |thread: usize| {
            // Each thread walks the cases in an order of its own, and every fifth call trains.
            for number in 0..calls / THREADS {
                let ((layer, expected, x), trains) =
                    (&cases[number * [1, 2, 4, 8][thread] % cases.len()], number % 5 == 0);
                assert!(call(layer, x, trains) == expected[usize::from(trains)], "call {number} on {x:?}");
            }
        };
        thread::scope(|scope| {
            // Unlike the scope's end, a join waits for the thread's own buffers to be dropped.
            let threads: [_; THREADS] = std::array::from_fn(|thread| scope.spawn(move || work(thread)));
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
        device.synchronize().unwrap();
        (device_bytes(), LIVE_BYTES.load(Ordering::Relaxed))
    };
    let ((device_before, heap_before), (device_after, heap_after)) = (run(CALLS / 10), run(CALLS));
    assert_eq!(device_after, device_before, "bytes on the device");
    assert!(heap_after - heap_before < HEAP_GROWTH, "the heap grew from {heap_before} to {heap_after} bytes");
}

#[test]
fn on_the_cpu() {
    // Each thread of the pool keeps a buffer from its first tile on, so with many the last may come late.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(2).build_global();
    soak(&Cpu::new(), || 0);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn on_cuda() {
    use cudarc::driver::sys;
    use moekit::contract::Memory;

    let device = moekit::Cuda::new(0).unwrap();
    let probe = Tensor::zeros(&device, F32, &[1]).unwrap();
    soak(&device, || {
        let (mut pool, mut used): (sys::CUmemoryPool, _) = (std::ptr::null_mut(), 0u64);
        let (of_pool, in_use) = (
            sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        );
        // SAFETY: the context and the probe are alive, and each attribute has the type of its destination.
        unsafe {
            sys::cuCtxSetCurrent(device.raw_context().cast()).result().unwrap();
            sys::cuPointerGetAttribute(
                (&raw mut pool).cast(),
                of_pool,
                probe.view().memory().address() as u64,
            )
            .result()
            .unwrap();
            sys::cuMemPoolGetAttribute(pool, in_use, (&raw mut used).cast()).result().unwrap();
        }
        used
    });
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs an adapter of Vulkan or DX12"]
fn on_wgpu() {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    let adapter =
        pollster::block_on(wgpu::Instance::new(descriptor).request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let own = moekit::Wgpu::from_device(&adapter, &device, &queue).unwrap();
    soak(&own, || device.generate_allocator_report().unwrap().total_allocated_bytes);
}
