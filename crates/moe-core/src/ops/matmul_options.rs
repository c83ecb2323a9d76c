//! The options of the grouped matmuls.

use std::ops::Range;

use crate::contract::Device;
use crate::internal::check::Check;
use crate::{Groups, Result, View};

/// What becomes of an output's old values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputMode {
    /// All are replaced: by results, or by zero outside the groups that take part.
    #[default]
    Replace,
    /// Those of the groups that take part are replaced, and the others kept.
    ReplaceLocal,
    /// Results are added to them, in f32 and before rounding, and the others kept.
    Add,
}

/// By default all groups take part, there is no bias, and the output is replaced.
#[derive(Debug)]
pub struct MatmulOptions<'a, B: Device> {
    group_offset: Option<usize>,
    pub(crate) mode: OutputMode,
    pub(crate) bias: Option<View<'a, B>>,
}

impl<'a, B: Device> MatmulOptions<'a, B> {
    /// The defaults.
    pub fn new() -> Self {
        Self { group_offset: None, mode: OutputMode::Replace, bias: None }
    }

    /// The weights are a shard: matrix `i` belongs to group `offset + i`. Rows keep their global positions.
    #[must_use]
    pub fn group_offset(self, offset: usize) -> Self {
        Self { group_offset: Some(offset), ..self }
    }

    /// See [`OutputMode`].
    #[must_use]
    pub fn mode(self, mode: OutputMode) -> Self {
        Self { mode, ..self }
    }

    /// Adds its matrix's row of `bias`, f32, f16 or bf16 `[matrices, outputs]`, to each result.
    #[must_use]
    pub fn bias(self, bias: impl Into<View<'a, B>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// The groups that the `matrices` of the argument `name` belong to.
    pub(crate) fn local_groups(
        &self,
        check: Check,
        name: &str,
        matrices: usize,
        groups: &Groups<B>,
    ) -> Result<Range<usize>> {
        let (count, first) = (groups.count(), self.group_offset.unwrap_or(0));
        let fits = if self.group_offset.is_some() {
            first.saturating_add(matrices) <= count
        } else {
            matrices == count
        };
        check.that(fits, || match self.group_offset {
            Some(offset) => format!(
                "`{name}` has {matrices} matrices from `group_offset` {offset}, but there are {count} groups"
            ),
            None => format!(
                "`{name}` has {matrices} matrices, but there are {count} groups; a shard needs `group_offset`"
            ),
        })?;
        Ok(first..first + matrices)
    }
}

impl<B: Device> Default for MatmulOptions<'_, B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B: Device> Clone for MatmulOptions<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for MatmulOptions<'_, B> {}
