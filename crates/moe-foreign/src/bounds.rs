//! Checks of group sizes and ends on the CPU.
//!
//! The core clamps bounds that are in a device's memory, because it never reads them back. On the CPU reading is free,
//! so a mistake there is refused instead.

use moe_core::{DType, Result, View};

use crate::{Call, Host, Place, invalid};

impl<B: Host> Call<B> {
    /// Refuses `sizes` that are negative, or that add up to more than `rows`.
    pub fn check_sizes(&self, name: &str, sizes: View<'_, B>, rows: usize) -> Result<()> {
        let sizes = self.host_integers(sizes)?;
        if let Some((index, size)) = sizes.iter().enumerate().find(|&(_, &size)| size < 0) {
            return Err(invalid(format!("`{name}[{index}]` is {size}, expected 0 or more")));
        }
        let total: i128 = sizes.into_iter().map(i128::from).sum();
        if total > rows as i128 {
            return Err(invalid(format!("`{name}` add up to {total}, but there are only {rows} rows")));
        }
        Ok(())
    }

    /// Refuses `ends` that are negative, that decrease, or that pass `limit`.
    pub fn check_ends(&self, name: &str, ends: View<'_, B>, limit: usize) -> Result<()> {
        let mut start = 0;
        for (index, end) in self.host_integers(ends)?.into_iter().enumerate() {
            if end < start || end as u64 > limit as u64 {
                return Err(invalid(format!("`{name}[{index}]` is {end}, expected {start} to {limit}")));
            }
            start = end;
        }
        Ok(())
    }

    /// The values of an i32 or i64 `vector` on the CPU, and none on a GPU.
    pub fn host_integers(&self, vector: View<'_, B>) -> Result<Vec<i64>> {
        if self.place != Place::Cpu {
            Ok(Vec::new())
        } else if vector.dtype() == DType::I32 {
            Ok(vector.to_vec::<i32>(&self.device)?.into_iter().map(i64::from).collect())
        } else {
            vector.to_vec(&self.device)
        }
    }
}
