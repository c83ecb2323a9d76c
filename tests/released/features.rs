//! The signatures that features add.

use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use moekit::cpu::InstructionSet;
use moekit::dist::*;
use moekit::models::*;
use moekit::*;

fn _back_ends() {
    signatures! {
        Cpu::new() -> Cpu;
        Cpu::with_instructions(InstructionSet) -> Result<Cpu>;
        Cuda::new(usize) -> Result<Cuda>;
        Cuda::with_options(usize, CudaOptions) -> Result<Cuda>;
        Cuda::count() -> Result<usize>;
        Cuda::raw_context(&Cuda) -> *mut c_void;
        Cuda::raw_stream(&Cuda) -> *mut c_void;
        CudaGraph::replay(&mut CudaGraph) -> Result<()>;
        CudaOptions::max_architecture(CudaOptions, u32) -> CudaOptions;
        Wgpu::new() -> Result<Wgpu>;
        Wgpu::with_options(WgpuOptions) -> Result<Wgpu>;
        Wgpu::from_device(&wgpu::Adapter, &wgpu::Device, &wgpu::Queue) -> Result<Wgpu>;
        Wgpu::is_software(&Wgpu) -> bool;
        Wgpu::share_buffer(&Wgpu, &wgpu::Buffer) -> Result<WgpuBuffer>;
        WgpuMemory::raw_buffer(&WgpuMemory) -> &dyn std::any::Any;
        WgpuOptions::portable(WgpuOptions) -> WgpuOptions;
        WgpuOptions::hardware_only(WgpuOptions) -> WgpuOptions;
    }
}

unsafe fn _foreign_cuda() {
    // SAFETY: this function is only compiled, and never called.
    unsafe {
        signatures! {
            Cuda::capture(&Cuda, fn() -> Result<()>) -> Result<CudaGraph>;
            Cuda::on_stream(&Cuda, *mut c_void) -> Result<Cuda>;
            Cuda::borrow_memory(&Cuda, u64, usize) -> Result<CudaBuffer>;
        }
    }
}

fn _checkpoints_and_ranks<B: Backend>() {
    signatures! {
        Checkpoint::open(&Path) -> Result<Checkpoint>;
        Checkpoint::summary(&Checkpoint) -> &Summary;
        Checkpoint::parts(&Checkpoint, usize) -> Result<Vec<Part>>;
        Checkpoint::load(&Checkpoint, &B, usize, Option<DType>) -> Result<Layer<B>>;
        Checkpoint::load_shard(&Checkpoint, &B, usize, Option<DType>, Range<usize>) -> Result<Layer<B>>;
        load(&B, &Path, usize) -> Result<Layer<B>>;
        ParallelLayer::backward(&ParallelLayer<B>, View<'_, B>, View<'_, B>, &ParallelTape<B>) -> Result<LayerGradients<B>>;
        ParallelLayer::backward_into(&ParallelLayer<B>, Gradients<'_, B>, View<'_, B>, Option<View<'_, B>>, View<'_, B>, &ParallelTape<B>) -> Result<()>;
        ParallelLayer::forward(&ParallelLayer<B>, View<'_, B>) -> Result<Tensor<B>>;
        ParallelLayer::forward_taped(&ParallelLayer<B>, View<'_, B>) -> Result<(Tensor<B>, ParallelTape<B>)>;
        ParallelLayer::new(Layer<B>, Rc<dyn Collectives<B>>) -> Result<ParallelLayer<B>>;
        ParallelLayer::shard(&ParallelLayer<B>) -> &Layer<B>;
        ParallelLayer::parameters_mut(&mut ParallelLayer<B>) -> _;
        ParallelLayer::selection_bias_mut(&mut ParallelLayer<B>) -> Option<ViewMut<'_, B>>;
        ParallelLayer::bytes_sent(&ParallelLayer<B>) -> u64;
        ParallelTape::logits(&ParallelTape<B>) -> View<'_, B>;
        ParallelTape::expert_ids(&ParallelTape<B>) -> View<'_, B>;
        ParallelTape::routing_weights(&ParallelTape<B>) -> View<'_, B>;
        ParallelTape::load(&ParallelTape<B>) -> &[usize];
        ParallelTape::received(&ParallelTape<B>) -> &[usize];
        ParallelTape::byte_count(&ParallelTape<B>) -> usize;
        world() -> Result<Rc<dyn Collectives<B>>>;
        pool_losses(&dyn Ranks, &mut RouterLosses<B>) -> Result<()>;
        SingleRank::new() -> SingleRank;
    }
}
