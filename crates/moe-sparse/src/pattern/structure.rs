//! A pattern on the host, where it is checked and rearranged.

use std::fmt::Display;
use std::ops::Range;

use moe_core::Result;

use super::{CHECK, Format};
use crate::check::zeros;

/// The extents of a pattern. Rows and columns are counted in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub format: Format,
    pub heads: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    /// From the shape in elements of the argument `name`: `[M, N]`, or for blocks `[C, M, N]`.
    pub fn new(format: Format, name: &str, shape: &[usize]) -> Result<Self> {
        let axes = [("heads", None), ("rows", None), ("columns", None)];
        CHECK.axes(name, shape, &axes[usize::from(format == Format::Csr)..])?;
        let (block, last) = (format.checked_block()?, shape.len() - 1);
        CHECK.that(shape[last - 1..].iter().all(|extent| extent.is_multiple_of(block)), || {
            format!("`{name}` has shape {shape:?}, which is not whole blocks of {block}")
        })?;
        let heads = if format == Format::Csr { 1 } else { shape[0] };
        let grid = Self { format, heads, rows: shape[last - 1] / block, columns: shape[last] / block };
        CHECK.extent(
            "heads times rows or columns of blocks",
            heads.saturating_mul(grid.rows.max(grid.columns)),
        )?;
        Ok(grid)
    }

    pub fn lines(self) -> usize {
        self.heads * self.rows
    }

    /// How errors speak of a line.
    fn name_of(self, line: usize) -> String {
        match self.format {
            Format::Csr => format!("row {line}"),
            Format::Blocks(_) => format!("block row {} of head {}", line % self.rows, line / self.rows),
        }
    }
}

/// Offsets that rise from zero to the number of columns, and columns that rise within each line and lie in the grid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Structure {
    pub grid: Grid,
    pub offsets: Vec<i32>,
    pub columns: Vec<i32>,
}

impl Structure {
    pub fn checked<I: Copy + Display + TryInto<usize>>(
        grid: Grid,
        offsets: &[I],
        columns: &[I],
    ) -> Result<Self> {
        CHECK.axes("offsets", &[offsets.len()], &[("rows + 1", Some(grid.lines() + 1))])?;
        let entries = CHECK.extent("the length of `columns`", columns.len())?;
        let number = |value: I| value.try_into().unwrap_or(usize::MAX);
        let mut own = Self { grid, offsets: zeros(offsets.len())?, columns: zeros(entries)? };
        CHECK.that(number(offsets[0]) == 0, || {
            format!("`offsets` starts row 0 at {}, expected 0", offsets[0])
        })?;
        for (line, bounds) in offsets.windows(2).enumerate() {
            let (start, end, row) = (number(bounds[0]), number(bounds[1]), || grid.name_of(line));
            CHECK.that((start..=entries).contains(&end), || {
                format!("`offsets` takes {} from {start} to {}, of {entries} entries", row(), bounds[1])
            })?;
            own.offsets[line + 1] = end as i32;
            for (entry, &given) in (start..).zip(&columns[start..end]) {
                CHECK.that(number(given) < grid.columns, || {
                    format!("`columns` has {given} in {}, but there are {} columns", row(), grid.columns)
                })?;
                let column = number(given) as i32;
                CHECK.that(entry == start || own.columns[entry - 1] < column, || {
                    format!(
                        "`columns` has {given} after {} in {}, but they must rise",
                        columns[entry - 1],
                        row()
                    )
                })?;
                own.columns[entry] = column;
            }
        }
        let end = own.offsets[grid.lines()];
        CHECK.that(end as usize == entries, || {
            format!("`offsets` ends the last row at {end}, but `columns` has {entries} entries")
        })?;
        Ok(own)
    }

    /// From the runs of columns of each line, which must rise and lie in the grid. It counts before it allocates.
    pub fn from_runs<I: IntoIterator<Item = Range<usize>>>(
        grid: Grid,
        runs_of: impl Fn(usize) -> I,
    ) -> Result<Self> {
        let (mut offsets, mut entries) = (zeros(grid.lines() + 1)?, 0usize);
        for (line, end) in offsets[1..].iter_mut().enumerate() {
            let length: usize = runs_of(line).into_iter().map(|run| run.len()).sum();
            entries = CHECK.extent("the number of entries", usize::saturating_add(entries, length))?;
            *end = entries as i32;
        }
        let mut columns = zeros(entries)?;
        let all = (0..grid.lines()).flat_map(&runs_of).flatten();
        columns.iter_mut().zip(all).for_each(|(slot, column)| *slot = column as i32);
        Ok(Self { grid, offsets, columns })
    }

    /// Also returns the position in `coordinates` of each entry.
    pub fn from_coordinates(shape: [usize; 2], coordinates: &[[usize; 2]]) -> Result<(Self, Vec<i32>)> {
        let grid = Grid::new(Format::Csr, "shape", &shape)?;
        CHECK.extent("the length of `coordinates`", coordinates.len())?;
        if let Some([row, column]) =
            coordinates.iter().find(|place| place[0] >= shape[0] || place[1] >= shape[1])
        {
            return Err(
                CHECK.error(format!("`coordinates` has row {row}, column {column}, outside {shape:?}"))
            );
        }
        let (offsets, mut sources) = sort_by_line(grid, coordinates.iter().map(|place| place[0]))?;
        let column_of = |&source: &i32| coordinates[source as usize][1];
        for (row, bounds) in offsets.windows(2).enumerate() {
            let own = &mut sources[bounds[0] as usize..bounds[1] as usize];
            own.sort_unstable_by_key(column_of);
            if let Some(pair) = own.windows(2).find(|pair| column_of(&pair[0]) == column_of(&pair[1])) {
                return Err(
                    CHECK.error(format!("`coordinates` has row {row}, column {} twice", column_of(&pair[0])))
                );
            }
        }
        let columns = sources.iter().map(|source| column_of(source) as i32).collect();
        Ok((Self { grid, offsets, columns }, sources))
    }

    pub fn entries_of(&self, line: usize) -> Range<usize> {
        self.offsets[line] as usize..self.offsets[line + 1] as usize
    }

    /// Each entry's line.
    pub fn lines(&self) -> Result<Vec<i32>> {
        let mut lines = zeros(self.columns.len())?;
        (0..self.grid.lines()).for_each(|line| lines[self.entries_of(line)].fill(line as i32));
        Ok(lines)
    }

    /// Also returns the position in `self` of each of its entries.
    pub fn transposed(&self) -> Result<(Self, Vec<i32>)> {
        let (Grid { rows, columns, .. }, lines) = (self.grid, self.lines()?);
        let grid = Grid { rows: columns, columns: rows, ..self.grid };
        let new_line = |(&line, &column): (&i32, &i32)| line as usize / rows * columns + column as usize;
        let (offsets, sources) = sort_by_line(grid, lines.iter().zip(&self.columns).map(new_line))?;
        let columns = sources.iter().map(|&source| lines[source as usize] % rows as i32).collect();
        Ok((Self { grid, offsets, columns }, sources))
    }
}

/// A stable counting sort. Returns the offsets, and the old position of each entry.
fn sort_by_line(
    grid: Grid,
    lines: impl ExactSizeIterator<Item = usize> + Clone,
) -> Result<(Vec<i32>, Vec<i32>)> {
    let (mut offsets, mut sources) = (zeros::<i32>(grid.lines() + 1)?, zeros(lines.len())?);
    lines.clone().for_each(|line| offsets[line + 1] += 1);
    // Each line's slot holds its start, and moves to its end as the line fills.
    let mut start = 0;
    for slot in &mut offsets[1..] {
        start += std::mem::replace(slot, start);
    }
    for (source, line) in lines.enumerate() {
        sources[offsets[line + 1] as usize] = source as i32;
        offsets[line + 1] += 1;
    }
    Ok((offsets, sources))
}
