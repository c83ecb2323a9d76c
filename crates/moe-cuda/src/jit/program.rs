//! All that decides a kernel's code: its sources, its settings, and the checks on its interface.

use std::ffi::CStr;

use moe_core::Result;

use super::nvrtc::{Nvrtc, Target};
use super::{CudaType, DTypeCode, Interface, Kernel, Parameters, Setting, cache};

/// A file's path within `kernels/`, by which it is included, and its text.
pub(crate) type Source = (&'static str, &'static str);

/// The [`Source`] at a path within `kernels/`.
macro_rules! source {
    ($path:expr) => {
        ($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)))
    };
}
pub(crate) use source;

/// Any kernel may include these.
const COMMON_HEADERS: &[Source] = &[
    source!("common/dtypes.cuh"),
    source!("common/groups.cuh"),
    source!("common/interface.cuh"),
    source!("common/math.cuh"),
    source!("common/matrix.cuh"),
    source!("common/pair_lists.cuh"),
    source!("common/prelude.cuh"),
    source!("ptx/cluster.cuh"),
    source!("ptx/loads.cuh"),
    source!("ptx/mbarrier.cuh"),
    source!("ptx/shared_pointer.cuh"),
    source!("ptx/sm80.cuh"),
    source!("ptx/sm90.cuh"),
    source!("ptx/tma.cuh"),
    source!("ptx/wgmma.cuh"),
];

/// The threads in a block, unless a program says otherwise.
pub(crate) const DEFAULT_THREADS: usize = 256;

/// What every launch of a kernel gives a block.
#[derive(Clone, Copy)]
pub(crate) struct BlockShape {
    pub threads: usize,
    /// The blocks in a cluster.
    pub cluster: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// Whether a block loops over the work, so that a smaller grid does all of it too.
    pub loops: bool,
}

/// A kernel's description, which [`Kernel::program`] builds.
#[derive(Clone)]
pub(crate) struct Program {
    file: Source,
    headers: Vec<Source>,
    pub entry: &'static CStr,
    pub block: BlockShape,
    /// The kernel's constant that must equal `block.threads`.
    threads_constant: &'static str,
    /// The text of settings.cuh.
    settings: String,
    interface: Interface,
}

impl Program {
    /// The function `entry` of `file`.
    pub fn new(file: Source, entry: &'static CStr) -> Self {
        let program = Self {
            file,
            headers: COMMON_HEADERS.to_vec(),
            entry,
            block: BlockShape { threads: DEFAULT_THREADS, cluster: 1, shared_bytes: 0, loops: true },
            threads_constant: "THREADS",
            settings: "#pragma once\n#include \"common/dtypes.cuh\"\n".into(),
            interface: Interface::default(),
        };
        program.declare::<DTypeCode>()
    }

    /// The program of `kernel`, with the checks that its entry point suits a launch.
    pub fn of<K: Kernel>(kernel: K) -> Self {
        let mut program = kernel.program();
        let parameters = K::Parameters::declare(&mut program.interface).join(", ");
        let signature =
            format!("IS_SAME<InRust<decltype(::{})>, void({parameters})>", program.entry.to_string_lossy());
        let (constant, threads) = (program.threads_constant, program.block.threads);
        program.assert(&signature).expect(constant, threads)
    }

    /// Lets the file include these too.
    pub fn headers(mut self, headers: &[Source]) -> Self {
        for &header in headers {
            if !self.headers.iter().any(|known| known.0 == header.0) {
                self.headers.push(header);
            }
        }
        self
    }

    /// Defines the constant `name` in settings.cuh.
    pub fn set(mut self, name: &str, value: impl Setting) -> Self {
        self.settings += &format!("constexpr auto {name} = {};\n", value.literal(&mut self.interface));
        self
    }

    /// Defines `name` in settings.cuh as a read-only array of words in global memory, which starts on 16 bytes.
    pub fn set_table(mut self, name: &str, bytes: &[u8]) -> Self {
        let words = bytes.as_chunks().0.iter().map(|&word| format!("{:#x}", u32::from_le_bytes(word)));
        let words = Vec::from_iter(words).join(", ");
        self.settings += &format!("__device__ const __align__(16) uint32 {name}[] = {{{words}}};\n");
        self
    }

    /// Defines `name` in settings.cuh as the type `definition`, which comes from `header`.
    pub fn set_type(mut self, name: &str, header: Source, definition: &str) -> Self {
        self.settings += &format!("#include \"{}\"\nusing {name} = {definition};\n", header.0);
        self.headers(&[header])
    }

    /// Declares a type that the file uses, though this entry point does not take it.
    pub fn declare<T: CudaType>(mut self) -> Self {
        T::declare(&mut self.interface);
        self
    }

    /// Checks a constant of the kernel that the host relies on.
    pub fn expect(self, constant: &str, value: usize) -> Self {
        self.assert(&format!("{constant} == {value}"))
    }

    fn assert(mut self, condition: &str) -> Self {
        self.interface.assert(condition);
        self
    }

    /// A block has `count` threads, which the kernel's `constant` must say too.
    pub fn threads(mut self, constant: &'static str, count: usize) -> Self {
        (self.threads_constant, self.block.threads) = (constant, count);
        self
    }

    /// A cluster has this many `blocks`, which the kernel gets as `CLUSTER`.
    pub fn cluster(mut self, blocks: usize) -> Self {
        self.block.cluster = blocks;
        self.set("CLUSTER", blocks)
    }

    /// The kernel does not loop over its work, so a launch gets all the blocks that it asks for: fewer than 2^31.
    pub fn without_grid_limit(mut self) -> Self {
        self.block.loops = false;
        self
    }

    /// A block has this much dynamic shared memory, which must cover the kernel's `SHARED_BYTES`.
    pub fn shared_bytes(mut self, bytes: usize) -> Self {
        self.block.shared_bytes = bytes;
        self.assert(&format!("SHARED_BYTES <= {bytes}"))
    }

    /// The code to load, from the disk cache if it is there.
    ///
    /// The checks make no code, so they are not in the cache's key, and the entry points of a file share one compile.
    pub fn image(&self, nvrtc: &Nvrtc, target: Target) -> Result<Vec<u8>> {
        let (options, version) = (target.options(), nvrtc.version());
        self.with_texts(|main, headers| {
            let texts = headers.iter().map(|(_, text)| *text);
            let inputs = texts.chain(options.iter().chain([&version]).map(String::as_str));
            cache::get_or_compile(cache::folder().as_deref(), inputs, || {
                nvrtc.compile(main, headers, &options, target).map(|(image, _)| image)
            })
        })
    }

    /// Calls `body` with the name and the text of the file to compile, and those of all that it may include.
    pub fn with_texts<R>(&self, body: impl FnOnce((&str, &str), &[(&str, &str)]) -> R) -> R {
        let [enums, assertions] = [&self.interface.enums, &self.interface.assertions]
            .map(|lines| lines.iter().cloned().collect::<String>());
        let (path, enums) = (self.file.0, format!("#pragma once\n{enums}"));
        let main = format!(
            "#include \"{path}\"\n#include \"common/interface.cuh\"\nnamespace interface {{\n{assertions}}}\n"
        );
        let own = [self.file, ("enums.cuh", &enums), ("settings.cuh", &self.settings)];
        body(
            (&format!("{}_checked.cu", self.entry.to_string_lossy()), &main),
            &[&self.headers[..], &own].concat(),
        )
    }

    /// Takes on the checks of `other` if that compiles to the same code, as another entry point of the file does.
    #[cfg(test)]
    pub fn absorb(&mut self, other: &Self) -> bool {
        let is_same = (self.file.0, &self.settings, &self.interface.enums)
            == (other.file.0, &other.settings, &other.interface.enums);
        if is_same {
            self.interface.assertions.extend(other.interface.assertions.iter().cloned());
        }
        is_same
    }
}
