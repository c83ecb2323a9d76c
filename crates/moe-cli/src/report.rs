//! Figures and the load chart, as text.

use std::io::{self, Write};
use std::time::Duration;

const BAR_WIDTH: usize = 40;

pub fn time(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds @ 0.01.. => format!("{:.2} ms", seconds * 1e3),
        seconds => format!("{:.1} us", seconds * 1e6),
    }
}

pub fn bytes(count: f64) -> String {
    let units =
        [(30, "GiB"), (20, "MiB"), (10, "KiB")].map(|(power, unit)| (count / f64::from(1 << power), unit));
    units
        .iter()
        .find(|(amount, _)| *amount >= 1.0)
        .map_or(format!("{count} B"), |(amount, unit)| format!("{amount:.1} {unit}"))
}

/// `amount` of `unit` in `duration`, such as `512.3 GFLOP/s`.
pub fn rate(amount: f64, unit: &str, duration: Duration) -> String {
    let rate = amount / duration.as_secs_f64().max(1e-9);
    let prefixes = [(1e13, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e3, 1e3, "k")];
    let (_, factor, prefix) = prefixes.into_iter().find(|&(from, ..)| rate >= from).unwrap_or((0.0, 1.0, ""));
    format!("{:.1} {prefix}{unit}/s", rate / factor)
}

/// One bar for each expert.
pub fn load_chart(out: &mut impl Write, load: &[usize]) -> io::Result<()> {
    let (busiest, total) = (load.iter().copied().max().unwrap_or(0), load.iter().sum::<usize>());
    let skew = (busiest * load.len()) as f64 / total.max(1) as f64;
    writeln!(out, "load     tokens for each expert; the busiest has {skew:.2} times the mean")?;
    for (expert, &tokens) in load.iter().enumerate() {
        let bar = "█".repeat((tokens * BAR_WIDTH).div_ceil(busiest.max(1)));
        writeln!(out, "{expert:>7}  {bar:<BAR_WIDTH$} {tokens}")?;
    }
    Ok(())
}
