//! One launch of a kernel: its operands and numbers, by the names that its shader uses.

pub(crate) mod operand;

use std::num::NonZeroU64;

use moe_core::{Error, ErrorKind, Result, View};

use self::operand::{Access, MAX_COUNT, Operand, Pages, has_quads};
use crate::runtime::queue::{ARGUMENT_BYTES, Dispatch};
use crate::shader::{
    Constant, Declaration, Shader, ShaderEnum, Source, Variants, argument_words, pipelines, sources,
};
use crate::{Wgpu, unsupported};

pub(crate) const MAX_OPERANDS: usize = 12;
/// The threads of most workgroups, and the most that every device allows.
pub(crate) const THREADS: usize = 256;
/// The columns of a workgroup of slices.wgsl.
pub(crate) const SLICE_COLUMNS: usize = 128;

#[must_use]
pub(crate) struct Launch<'a> {
    wgpu: &'a Wgpu,
    op: &'static str,
    shader: Shader,
    operands: Vec<Operand<'a>>,
    numbers: Vec<u32>,
    /// The name of a number that is too large for a shader.
    overflow: Option<&'static str>,
    /// See [`Launch::specialized`].
    specialized: Option<&'static [&'static str]>,
}

impl Wgpu {
    /// The first of `sources` names the kernel.
    pub(crate) fn launch(&self, op: &'static str, sources: &[Source]) -> Launch<'_> {
        let shader = Shader { sources: sources.into(), ..Shader::default() };
        Launch {
            wgpu: self,
            op,
            shader,
            operands: Vec::new(),
            numbers: Vec::new(),
            overflow: None,
            specialized: None,
        }
        .constant("HAS_EXACT_F16", self.has_exact_f16)
    }
}

impl<'a> Launch<'a> {
    pub fn with(mut self, sources: &[Source]) -> Self {
        self.shader.sources.extend(sources);
        self
    }

    pub fn using_subgroups(mut self) -> Self {
        self.shader.uses_subgroups = true;
        self
    }

    /// Binds the texture of codebooks, if it is `needed`.
    pub fn using_codebooks(mut self, needed: bool) -> Self {
        self.shader.uses_codebooks = needed;
        self
    }

    /// Adds the workgroup's sums and maxima, in the fastest form that the device has.
    pub fn with_reductions(self) -> Self {
        if self.wgpu.context.has_subgroups {
            self.with(sources!["common/reduce_subgroups"]).using_subgroups()
        } else {
            self.with(sources!["common/reduce"])
        }
    }

    /// Adds the workgroup's prefix scan, which takes [`THREADS`] threads.
    pub fn with_scan(self) -> Self {
        self.with(sources!["common/scan"]).threads(THREADS)
    }

    /// Adds slices.wgsl, for a workgroup that sums [`SLICE_COLUMNS`] columns of many rows.
    pub fn with_slices(self) -> Self {
        self.with(sources!["common/slices"]).size("LANES", SLICE_COLUMNS / 4)
    }

    pub fn input(self, name: &'static str, view: impl Into<Option<View<'a, Wgpu>>>) -> Self {
        self.operand(name, view.into(), Access::Read)
    }

    pub fn output(self, name: &'static str, view: impl Into<Option<View<'a, Wgpu>>>) -> Self {
        self.operand(name, view.into(), Access::Write)
    }

    /// An output whose elements the kernel also reads, to compute others.
    pub fn update(self, name: &'static str, view: impl Into<Option<View<'a, Wgpu>>>) -> Self {
        self.operand(name, view.into(), Access::Update)
    }

    fn operand(mut self, name: &'static str, view: Option<View<'a, Wgpu>>, access: Access) -> Self {
        self.operands.push(Operand { name, argument: name, view, access, quads: None });
        self
    }

    /// What the caller knows the last operand as.
    pub fn called(mut self, argument: &'static str) -> Self {
        self.operands.iter_mut().rev().take(1).for_each(|operand| operand.argument = argument);
        self
    }

    /// Takes these operands in quads if that is `allowed`, and all of them can be. Otherwise their dtypes stay out of
    /// the shader, so that one serves every awkward case.
    pub fn quads(mut self, names: &[&str], allowed: bool) -> Self {
        let views = || {
            self.operands
                .iter()
                .filter(|operand| names.contains(&operand.name))
                .filter_map(|operand| operand.view)
        };
        if let Some(first) = views().next().filter(|_| allowed && views().all(has_quads)) {
            for operand in self.operands.iter_mut().filter(|operand| names.contains(&operand.name)) {
                operand.quads = Some(operand.view.unwrap_or(first).dtype());
            }
        }
        self
    }

    pub fn constant(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.shader.constants.push((name, value.into()));
        self
    }

    /// A constant that is a count.
    pub fn size(self, name: &'static str, value: usize) -> Self {
        self.constant(name, value as u32)
    }

    /// Sets the size of a workgroup, for a kernel whose work the host divides by it.
    pub fn threads(self, count: usize) -> Self {
        self.size("THREADS", count)
    }

    /// Declares the variants of `T`.
    pub fn with_enum<T: ShaderEnum>(mut self) -> Self {
        self.shader.enums.push(Variants::of::<T>());
        self
    }

    /// Repeats each line that mentions `word`. Drivers leave an array that a loop indexes out of their registers.
    pub fn unrolled(mut self, word: &'static str, count: usize) -> Self {
        self.shader.unrolled.push((word, count));
        self
    }

    /// Compiles in these numbers, and the dtype or the absence of every operand. That makes more shaders but shorter
    /// ones, for a kernel that is over so soon that fetching its instructions takes much of its time.
    pub fn specialized(self, numbers: &'static [&'static str]) -> Self {
        Self { specialized: Some(numbers), ..self }
    }

    pub fn number(mut self, name: &'static str, value: usize) -> Self {
        self.overflow = self.overflow.or((value > MAX_COUNT).then_some(name));
        self.bits(name, value as u32)
    }

    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.bits(name, value.into())
    }

    pub fn bits(mut self, name: &'static str, value: u32) -> Self {
        self.shader.numbers.push((name, "u32"));
        self.numbers.push(value);
        self
    }

    pub fn float(mut self, name: &'static str, value: f32) -> Self {
        self.shader.numbers.push((name, "f32"));
        self.numbers.push(value.to_bits());
        self
    }

    /// Runs a kernel of flat.wgsl.
    pub fn run_flat(self, rows: usize, across: usize) -> Result<()> {
        let count = rows.saturating_mul(across);
        self.with(sources!["common/flat"])
            .threads(THREADS)
            .number("count", count)
            .number("across", across)
            .run(count.div_ceil(THREADS))
    }

    /// Runs a workgroup for each item. With none, the operands are still checked.
    pub fn run(self, items: usize) -> Result<()> {
        let limit = self.wgpu.context.limits.max_compute_workgroups_per_dimension as usize;
        let height = items.div_ceil(limit);
        let width = items.div_ceil(height.max(1));
        let mut launch = self.number("items", items).number("grid_width", width);
        let (wgpu, op) = (launch.wgpu, launch.op);
        let pages = launch.pages()?;
        if items == 0 {
            return Ok(());
        }
        if let Some(name) = launch.overflow.or((height > limit).then_some("items")) {
            return Err(unsupported(
                op,
                &format!("work so large that its `{name}` passes a shader's 32 bits"),
            ));
        }
        launch.check_aliases()?;
        let passes = launch.passes(pages)?;
        let grid = [width as u32, height as u32];
        let dispatches = passes.iter().filter_map(|pages| launch.dispatch(pages, grid).transpose());
        wgpu.context.enqueue(op, dispatches.collect::<Result<_>>()?)
    }

    /// [`run`](Self::run) for a fused kernel, whose work separate ones can do with fewer bindings each. Returns false,
    /// having done nothing, unless each operand takes one binding and the device has that many.
    pub fn run_if_it_fits(self, items: usize) -> Result<bool> {
        let pages = self.pages()?;
        if pages.iter().any(|own| own.bound.len() > 1) || !self.fits(&pages) {
            return Ok(false);
        }
        self.run(items).map(|()| true)
    }

    fn pages(&self) -> Result<Vec<Pages>> {
        self.operands.iter().map(|operand| operand.pages(self.wgpu, self.op)).collect()
    }

    fn max_bindings(&self) -> u32 {
        let limits = &self.wgpu.context.limits;
        let others = 1 + u32::from(self.shader.uses_codebooks);
        limits
            .max_storage_buffers_per_shader_stage
            .min(limits.max_bindings_per_bind_group.saturating_sub(others))
    }

    fn fits(&self, pages: &[Pages]) -> bool {
        pages.iter().map(|own| own.bound.len()).sum::<usize>() <= self.max_bindings() as usize
    }

    /// Borrows rule this out, except for an application's buffer that is shared twice.
    fn check_aliases(&self) -> Result<()> {
        let buffer = |operand: &Operand<'a>| operand.view.map(|view| &view.memory().buffer);
        for output in
            self.operands.iter().filter(|operand| operand.access != Access::Read && operand.view.is_some())
        {
            if let Some(input) = self
                .operands
                .iter()
                .find(|other| other.access == Access::Read && buffer(other) == buffer(output))
            {
                let message = format!("`{}` and `{}` are in one buffer", output.argument, input.argument);
                return Err(Error::new(ErrorKind::InvalidArgument, self.op, message));
            }
        }
        Ok(())
    }

    /// The pages that each dispatch binds. There is one dispatch unless they outnumber the device's bindings. Then the
    /// whole kernel runs for each page of each output, and its other stores are dropped.
    fn passes(&self, pages: Vec<Pages>) -> Result<Vec<Vec<Pages>>> {
        let (limits, limit) = (&self.wgpu.context.limits, self.max_bindings());
        let fits = |pages: &Vec<Pages>| self.fits(pages);
        // With placeholders, the shader is the same whichever optional operands are there.
        let mut padded = pages.clone();
        padded.iter_mut().for_each(|own| own.bound.end = own.bound.end.max(1));
        if let Some(all) = [padded, pages.clone()].into_iter().find(fits) {
            return Ok(vec![all]);
        }
        let outputs = || (0..pages.len()).filter(|&slot| self.operands[slot].access == Access::Write);
        let only = |(slot, page): (usize, usize)| {
            let mut pages = pages.clone();
            outputs()
                .for_each(|other| pages[other].bound = if other == slot { page..page + 1 } else { 0..0 });
            pages
        };
        let passes: Vec<_> = outputs()
            .flat_map(|slot| pages[slot].bound.clone().map(move |page| (slot, page)))
            .map(only)
            .collect();
        if self.operands.iter().all(|operand| operand.access != Access::Update)
            && passes.first().is_some_and(fits)
        {
            return Ok(passes);
        }
        let largest = self.operands.iter().zip(&pages).max_by_key(|(_, pages)| pages.bound.len());
        let (name, bytes) =
            (largest.map_or("", |(operand, _)| operand.argument), limits.max_storage_buffer_binding_size);
        let message = format!(
            "`{name}` and the other operands need more than the device's {limit} bindings of {bytes} bytes"
        );
        Err(Error::new(ErrorKind::Unsupported, self.op, message))
    }

    /// None while this thread rehearses.
    fn dispatch(&mut self, pages: &[Pages], grid: [u32; 2]) -> Result<Option<Dispatch>> {
        let (context, operands) = (&self.wgpu.context, || self.operands.iter().zip(pages));
        let declare = |(operand, pages): (&Operand<'_>, &Pages)| Declaration {
            name: operand.name,
            is_written: operand.access != Access::Read,
            quads: operand.quads,
            pages: pages.bound.len(),
            page_bytes: pages.page_bytes,
        };
        self.shader.operands = operands().map(declare).collect();
        if let Some(names) = self.specialized {
            let dtypes = operands().flat_map(|(operand, pages)| {
                let view = operand.uniform(pages);
                [(operand.name, ".dtype", view.dtype), (operand.name, ".size_log2", view.size_log2)]
            });
            let numbers =
                self.shader.numbers.iter().zip(&self.numbers).map(|(&(name, _), &value)| (name, "", value));
            self.shader.known = dtypes.chain(numbers.filter(|(name, ..)| names.contains(name))).collect();
        }
        let codebooks = context.codebooks.as_ref().filter(|_| self.shader.uses_codebooks);
        if self.shader.uses_codebooks && codebooks.is_none() {
            return Err(unsupported(
                self.op,
                "`weights` with a codebook, on a device whose limits allow no texture for it",
            ));
        }
        if pipelines::note(self.op, &self.shader) {
            return Ok(None);
        }
        let pipeline = context.pipeline(self.op, &self.shader)?;

        let uniform = wgpu::BufferBinding {
            buffer: &context.queue.arguments,
            offset: 0,
            size: NonZeroU64::new(ARGUMENT_BYTES as u64),
        };
        let buffers = operands()
            .enumerate()
            .flat_map(|(slot, (operand, pages))| operand.bindings(self.wgpu, pages, slot));
        let resources = [uniform]
            .into_iter()
            .chain(buffers)
            .map(wgpu::BindingResource::Buffer)
            .chain(codebooks.map(wgpu::BindingResource::TextureView));
        let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
        let entries: Vec<_> = (0..).zip(resources).map(entry).collect();
        let group = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let bindings = context.guard(self.op, || context.device.create_bind_group(&group))?;
        let arguments =
            argument_words(operands().map(|(operand, pages)| operand.uniform(pages)), &self.numbers);
        let outputs = self.operands.iter().filter(|operand| operand.access != Access::Read);
        let protected_outputs =
            outputs.filter_map(|operand| operand.view?.memory().protected.clone()).collect();
        Ok(Some(Dispatch { pipeline: pipeline.raw, bindings, arguments, grid, protected_outputs }))
    }
}
