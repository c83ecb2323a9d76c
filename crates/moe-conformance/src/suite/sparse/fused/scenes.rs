//! The cases: a few kernels, each in several scenes.

use moe_core::DType::{self, BF16, F16, F32};
use moe_sparse::Format::{self, Blocks, Csr};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::Case;
use crate::suite::placed::Placement::{self, Odd, Packed, Pitched, Spread, Transposed};

/// What a GPU compiles a kernel for. That takes seconds, so there are few.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub dtype: DType,
    pub format: Format,
    /// Of a key, and of a value.
    pub widths: [usize; 2],
}

const LARGE: Kernel = Kernel { dtype: BF16, format: Blocks(128), widths: [128, 128] };
const MEDIUM: Kernel = Kernel { dtype: BF16, format: Blocks(64), widths: [64, 48] };
const WIDE: Kernel = Kernel { dtype: F16, format: Blocks(64), widths: [256, 200] };
const SMALL: Kernel = Kernel { dtype: F16, format: Blocks(16), widths: [24, 40] };
const ODD: Kernel = Kernel { dtype: F32, format: Blocks(32), widths: [33, 7] };
const ROWS: Kernel = Kernel { dtype: F32, format: Csr, widths: [40, 19] };
const WIDE_ROWS: Kernel = Kernel { dtype: BF16, format: Csr, widths: [136, 256] };

/// CSR has this many rows and columns for each block of a scene.
const CSR_TOKENS: usize = 13;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entries {
    /// This share of them, but for an empty row and an empty column.
    Random(f32),
    /// The first row and the first column, long enough that a GPU cuts them into parts, and nothing else.
    Global,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    Normal,
    /// Scores grow along a row, so that its largest keeps moving.
    Rising,
    /// A few keys and values hold NaN and infinity. They may harm only the queries that see them.
    NanKeys,
    /// The same for queries and gradients.
    NanQueries,
}

#[derive(Clone, Copy, Debug)]
pub struct Scene {
    pub batch: usize,
    pub key_heads: usize,
    /// The heads of the queries for each of those.
    pub group: usize,
    /// Whether each head of the queries has its own layout of blocks.
    layout_by_head: bool,
    /// Rows and columns of blocks.
    grid: [usize; 2],
    entries: Entries,
    pub causal: bool,
    pub scale: Option<f32>,
    pub data: Data,
}

const PLAIN: Scene = Scene {
    batch: 2,
    key_heads: 2,
    group: 1,
    layout_by_head: true,
    grid: [3, 4],
    entries: Entries::Random(0.5),
    causal: false,
    scale: None,
    data: Data::Normal,
};
const GROUPED: Scene = Scene { batch: 1, group: 2, grid: [4, 3], causal: true, ..PLAIN };
const SHARED: Scene = Scene { key_heads: 1, group: 3, layout_by_head: false, scale: Some(0.1), ..GROUPED };
const ONE_GROUP: Scene = Scene { key_heads: 1, grid: [3, 3], ..GROUPED };
const RISING: Scene = Scene {
    batch: 1,
    key_heads: 1,
    grid: [1, 12],
    entries: Entries::Random(1.0),
    data: Data::Rising,
    ..PLAIN
};
const GLOBAL: Scene = Scene { batch: 1, key_heads: 1, entries: Entries::Global, ..PLAIN };
const MANY: Scene =
    Scene { batch: 5, key_heads: 8, grid: [15, 15], entries: Entries::Random(0.1), ..GROUPED };

/// Both passes, into poisoned outputs.
#[derive(Clone, Debug)]
pub struct Fused {
    pub kernel: Kernel,
    pub scene: Scene,
    /// Of the queries, keys, values, gradient and output, and of the three gradients.
    pub placements: [Placement; 8],
    pub seed: u64,
}

impl Case for Fused {
    const OP: &'static str = "fused_attention";

    fn examples() -> Vec<(&'static str, Self)> {
        let strides = |kernel| Self {
            placements: [Transposed, Transposed, Transposed, Transposed, Spread, Odd, Spread, Transposed],
            ..Self::new(kernel, ONE_GROUP)
        };
        vec![
            ("bf16_64_strides", strides(MEDIUM)),
            ("f32_32_strides", strides(ODD)),
            ("f32_csr_strides", strides(ROWS)),
            ("bf16_64_many_lines_slow", Self::new(MEDIUM, MANY)),
            ("f32_csr_many_lines_slow", Self::new(ROWS, MANY)),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        let scenes = [
            ("plain", PLAIN),
            ("causal_grouped", GROUPED),
            ("shared_layout", SHARED),
            ("rising", RISING),
            ("nan_keys", Scene { data: Data::NanKeys, ..ONE_GROUP }),
            ("nan_queries", Scene { data: Data::NanQueries, ..ONE_GROUP }),
            ("global", GLOBAL),
            ("global_grouped", Scene { batch: 2, group: 2, causal: true, ..GLOBAL }),
        ];
        // With the scenes that take too long to run by default.
        let kernels: [(_, _, &[_]); 7] = [
            ("bf16_128", LARGE, &["plain", "shared_layout", "nan_queries", "global", "global_grouped"]),
            ("bf16_64", MEDIUM, &["global_grouped"]),
            ("f16_64_wide", WIDE, &["plain", "shared_layout", "nan_queries", "global", "global_grouped"]),
            ("f16_16", SMALL, &[]),
            ("f32_32", ODD, &["global_grouped"]),
            ("f32_csr", ROWS, &[]),
            ("bf16_csr_wide", WIDE_ROWS, &["global_grouped"]),
        ];
        let cases = kernels.into_iter().flat_map(|(name, kernel, slow)| {
            scenes.map(|(scene_name, scene)| {
                let suffix = if slow.contains(&scene_name) { "_slow" } else { "" };
                (format!("{name}_{scene_name}{suffix}"), Self::new(kernel, scene))
            })
        });
        cases.collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let sizes = ([1..3usize, 1..3, 1..4], [1..5usize, 1..5], 0.0..1.0f32);
        let data = select(&[Data::Normal, Data::Normal, Data::Rising, Data::NanKeys, Data::NanQueries]);
        let scene = (sizes, any::<[bool; 2]>(), data).prop_map(
            |(([batch, key_heads, group], grid, density), [layout_by_head, causal], data)| {
                let entries = Entries::Random(density);
                Scene { batch, key_heads, group, layout_by_head, grid, entries, causal, scale: None, data }
            },
        );
        (select(&[SMALL, ODD, ROWS]), scene, Placement::strategy(), any::<u64>())
            .prop_map(|(kernel, scene, placements, seed)| Self { kernel, scene, placements, seed })
    }
}

impl Fused {
    fn new(kernel: Kernel, scene: Scene) -> Self {
        let placements = [Packed, Pitched, Packed, Pitched, Pitched, Packed, Pitched, Packed];
        Self { kernel, scene, placements, seed: 1 }
    }

    pub fn heads(&self) -> usize {
        self.scene.key_heads * self.scene.group
    }

    /// The heads of the pattern.
    pub fn layouts(&self) -> usize {
        if self.scene.layout_by_head && self.kernel.format != Csr { self.heads() } else { 1 }
    }

    /// `[M, N]`.
    pub fn tokens(&self) -> [usize; 2] {
        match (self.scene.entries, self.kernel.format) {
            (Entries::Global, Csr) => [600; 2],
            (Entries::Global, _) => [2176; 2],
            (_, Csr) => self.scene.grid.map(|extent| extent * CSR_TOKENS),
            (_, format) => self.scene.grid.map(|extent| extent * format.block()),
        }
    }

    /// The columns of each line of the pattern.
    pub fn lines(&self, random: &mut Random) -> Vec<Vec<usize>> {
        let [rows, columns] = self.tokens().map(|tokens| tokens / self.kernel.format.block());
        let mut is_entry = |line: usize, column: usize| match self.scene.entries {
            Entries::Global => line.is_multiple_of(rows) || column == 0,
            // The diagonal is where the causal rule cuts.
            Entries::Random(density) => {
                line != 1 && column != 1 && (line % rows == column || random.uniform() < density)
            }
        };
        let line = |line| (0..columns).filter(|&column| is_entry(line, column)).collect();
        (0..self.layouts() * rows).map(line).collect()
    }
}
