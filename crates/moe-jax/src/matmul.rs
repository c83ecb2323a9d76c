//! `gmm` and `tgmm`.
//!
//! Every target takes `lhs`, `rhs`, `window`, `group_sizes`, `group_offset` and perhaps `existing_out`, and has the
//! results `out` and `scratch`. `existing_out` is an alias of `out`, so its values are there already.
//!
//! The core takes a shard's offset from the host, but here it is on the device. So XLA first computes the `window`: the
//! sizes of the shard's groups, after one group for all the rows before them. In the window, the offset is always 1.
//! Without a shard the window is `group_sizes` itself.

use moe_core::{Groups, MatmulOptions, OutputMode, Result, View, ViewMut};
use moe_foreign::{Array, Call, Host, invalid};

use crate::frame::Frame;
use crate::platform::Platform;

/// One of the products.
pub trait Op {
    /// The name that Python calls it by.
    const TARGET: &str;
    /// What becomes of `existing_out`.
    const EXISTING: OutputMode;

    fn run<B: Host>(device: &B, operands: Operands<'_, B>) -> Result<()>;
}

pub struct Operands<'a, B: Host> {
    out: ViewMut<'a, B>,
    lhs: View<'a, B>,
    rhs: View<'a, B>,
    groups: &'a Groups<B>,
    mode: OutputMode,
}

impl<'a, B: Host> Operands<'a, B> {
    /// The stack `matrices` belongs to the last groups of the window.
    fn options(&self, matrices: &[usize]) -> MatmulOptions<'a, B> {
        let offset = self.groups.count().saturating_sub(length(matrices));
        MatmulOptions::new().group_offset(offset).mode(self.mode)
    }
}

/// `[M, K]` times `[G, K, N]`, or times `[G, N, K]` if it is transposed.
pub struct Gmm<const TRANSPOSED: bool>;

impl<const TRANSPOSED: bool> Op for Gmm<TRANSPOSED> {
    const TARGET: &str = if TRANSPOSED { "moekit_gmm_transposed" } else { "moekit_gmm" };
    const EXISTING: OutputMode = OutputMode::ReplaceLocal;

    fn run<B: Host>(device: &B, operands: Operands<'_, B>) -> Result<()> {
        let options = operands.options(operands.rhs.shape());
        let Operands { out, lhs, rhs, groups, .. } = operands;
        let weights = if TRANSPOSED { rhs } else { rhs.transpose(1, 2)? };
        moe_core::grouped_matmul_into(device, out, lhs, weights, groups, options)
    }
}

/// `[G, K, N]` from `[M, K]` and `[M, N]`.
pub struct Tgmm;

impl Op for Tgmm {
    const TARGET: &str = "moekit_tgmm";
    const EXISTING: OutputMode = OutputMode::Add;

    fn run<B: Host>(device: &B, operands: Operands<'_, B>) -> Result<()> {
        let options = operands.options(operands.out.shape());
        let Operands { out, lhs, rhs, groups, .. } = operands;
        moe_core::weight_gradient_into(device, out, lhs, rhs, groups, options)
    }
}

pub fn run<O: Op, B: Platform>(frame: &Frame<'_>) -> Result<()> {
    let place = B::place(frame)?;
    // SAFETY: the arrays stay in this function, and `existing` is never borrowed.
    let [arguments, results] = unsafe { frame.arrays(place)? };
    let ([lhs, rhs, window, sizes, offset, existing @ ..], [out, scratch]) = (&*arguments, &*results) else {
        return Err(invalid(format!(
            "{} got {} arguments and {} results",
            O::TARGET,
            arguments.len(),
            results.len()
        )));
    };
    // SAFETY: the device stays in this function, and nothing else gets `scratch`.
    let call = Call { device: unsafe { B::open(frame, scratch)? }, place };
    let rows = length(lhs.layout.shape());
    check_shard(&call, sizes, offset, rows)?;
    let groups = Groups::from_device_sizes(&call.device, call.lend("window", window)?.view(), rows)?;
    let (mut out, lhs, rhs) = (call.lend("out", out)?, call.lend("lhs", lhs)?, call.lend("rhs", rhs)?);
    let mode = if existing.is_empty() { OutputMode::Replace } else { O::EXISTING };
    O::run(
        &call.device,
        Operands { out: out.output()?, lhs: lhs.view(), rhs: rhs.view(), groups: &groups, mode },
    )
}

/// On the CPU, refuses what the window has clamped.
fn check_shard<B: Host>(call: &Call<B>, sizes: &Array, offset: &Array, rows: usize) -> Result<()> {
    call.check_sizes("group_sizes", call.lend("group_sizes", sizes)?.view(), rows)?;
    let groups = length(sizes.layout.shape()) as i64;
    match *call.host_integers(call.lend("group_offset", offset)?.view())? {
        [offset] if !(0..=groups).contains(&offset) => {
            Err(invalid(format!("`group_offset` is {offset}, but there are {groups} groups")))
        }
        _ => Ok(()),
    }
}

/// The extent of the first axis. The core refuses a scalar.
fn length(shape: &[usize]) -> usize {
    shape.first().copied().unwrap_or(0)
}
