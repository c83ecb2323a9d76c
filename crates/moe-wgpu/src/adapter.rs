//! Choosing an adapter, and opening its device.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use moe_core::{DType, Error, ErrorKind, Result, Tensor, f16};
use wgpu::{Adapter, DeviceType, Features};

use crate::shader::sources;
use crate::{Wgpu, WgpuOptions};

/// What the faster shaders and the timer use.
const OPTIONAL_FEATURES: Features = Features::SUBGROUP
    .union(Features::SHADER_F16)
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
    .union(Features::TIMESTAMP_QUERY);

/// NVIDIA's Vulkan driver can hang if threads open and close devices at once. So the process has one instance, whose
/// devices take turns.
static INSTANCE: LazyLock<Mutex<wgpu::Instance>> = LazyLock::new(|| {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // By default a debug build loads validation layers, and compiles shaders without optimisation.
    descriptor.flags = wgpu::InstanceFlags::empty();
    // An application may have built wgpu with OpenGL too, which falls short of WebGPU.
    descriptor.backends = wgpu::Backends::PRIMARY;
    Mutex::new(create_instance(descriptor.with_env()))
});

pub(crate) fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, "wgpu", message)
}

fn take_turn() -> MutexGuard<'static, wgpu::Instance> {
    INSTANCE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A device that moekit opened. It is dropped after all other handles, and so closes the device.
pub(crate) struct Opened(Option<(Adapter, wgpu::Device, wgpu::Queue)>);

impl Opened {
    pub fn handles(&self) -> (Adapter, wgpu::Device, wgpu::Queue) {
        self.0.clone().expect("only `drop` takes them")
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _turn = take_turn();
        self.0 = None;
    }
}

pub(crate) fn open(options: WgpuOptions) -> Result<Opened> {
    let instance = take_turn();
    let adapter = choose(&instance)?;
    let info = adapter.get_info();
    if options.hardware_only && info.device_type == DeviceType::Cpu {
        return Err(unavailable(format!("the adapter, {}, runs in software", info.name)));
    }
    let mut descriptor = wgpu::DeviceDescriptor { label: Some("moekit"), ..Default::default() };
    if !options.portable {
        descriptor.required_features = adapter.features() & OPTIONAL_FEATURES;
        descriptor.required_limits = adapter.limits();
        // SAFETY: the one experimental feature is cooperative matrices. Only our shaders use them, on workgroup
        // memory, at offsets that depend on no input.
        descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .map_err(|error| unavailable(format!("cannot open {}: {error}", info.name)))?;
    Ok(Opened(Some((adapter, device, queue))))
}

#[cfg(not(target_os = "linux"))]
fn create_instance(descriptor: wgpu::InstanceDescriptor) -> wgpu::Instance {
    wgpu::Instance::new(descriptor)
}

/// wgpu always asks Vulkan for Wayland surfaces. Mesa then looks for a compositor, and on a machine with no desktop
/// libwayland prints "XDG_RUNTIME_DIR is invalid or not set". We draw nothing, so we leave that extension out.
#[cfg(target_os = "linux")]
fn create_instance(descriptor: wgpu::InstanceDescriptor) -> wgpu::Instance {
    use wgpu::hal::{api, vulkan};

    // WGPU_BACKEND may ask for OpenGL, which is the only other API on Linux.
    if descriptor.backends.contains(wgpu::Backends::GL) {
        return wgpu::Instance::new(descriptor);
    }
    let mut builder = wgpu::wgc::instance::InstanceBuilder::new("wgpu", descriptor, None);
    builder.try_add_custom_hal(api::Vulkan, |descriptor| {
        let without_wayland: Box<vulkan::CreateInstanceCallback> =
            Box::new(|arguments| arguments.extensions.retain(|&name| name != c"VK_KHR_wayland_surface"));
        // SAFETY: wgpu asks that no extension is removed, since it may rely on them. It uses this one only to create
        // a surface, after checking that it is in this list, and we create none. Drivers without it work the same way.
        unsafe { vulkan::Instance::init_with_callback(descriptor, Some(without_wayland)) }
    });
    wgpu::Instance::from_core(builder.build())
}

fn choose(instance: &wgpu::Instance) -> Result<Adapter> {
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    if let Ok(wanted) = std::env::var("WGPU_ADAPTER_NAME") {
        let names: Vec<_> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
        adapters.retain(|adapter| adapter.get_info().name.to_lowercase().contains(&wanted.to_lowercase()));
        if adapters.is_empty() {
            return Err(unavailable(format!(
                "WGPU_ADAPTER_NAME is `{wanted}`, but the adapters are {names:?}"
            )));
        }
    }
    let rank = |adapter: &Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    let advice = "found no adapter; install the GPU's driver, and on Linux the Vulkan loader (libvulkan1)";
    adapters.into_iter().min_by_key(rank).ok_or_else(|| unavailable(advice.into()))
}

/// Refuses a version of lavapipe that ends a shader's loops after 65,535 rounds in all, which would give wrong results.
/// Returns whether the built-ins that pack and unpack f16 are exact.
pub(crate) fn probe(wgpu: &Wgpu) -> Result<bool> {
    // Ties both ways, a value past one, a subnormal, the first overflow, and NaN.
    let values = [2049.0, 2051.0, -2049.25, 1.5 * 2f32.powi(-24), 65520.0, f32::NAN];
    let x = Tensor::from_slice(wgpu, &values, &[values.len()])?;
    let answers = Tensor::zeros(wgpu, DType::I32, &[1 + values.len()])?;
    let rounds = if wgpu.is_software() { 70_000 } else { 0 };
    let launch =
        wgpu.launch("wgpu", sources!["common/probe"]).input("x", x.view()).update("out", answers.view());
    launch.number("rounds", rounds).bits("zero", 0).run_flat(1, values.len())?;
    let answers = answers.to_vec::<i32>()?;
    if answers[0] != rounds as i32 {
        let wgpu::AdapterInfo { name, driver_info: driver, .. } = wgpu.context.device.adapter_info();
        return Err(unavailable(format!("{name} with {driver} ends long loops early; Mesa 26.2 does not")));
    }
    Ok(values.iter().zip(&answers[1..]).all(|(&value, &bits)| {
        let found = f32::from_bits(bits as u32);
        found == f16::from_f32(value).to_f32() || (found.is_nan() && value.is_nan())
    }))
}
