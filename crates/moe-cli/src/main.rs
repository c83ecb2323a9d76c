//! The `moekit` program.

#![forbid(unsafe_code)]

mod bench;
mod device;
mod input;
mod inspect;
mod interrupt;
mod job;
mod model;
mod options;
mod output;
#[cfg(feature = "mpi")]
mod parallel;
mod report;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use moekit::models::internal::printable;

use options::{Command, Options};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[cfg(not(feature = "mpi"))]
const WITHOUT_MPI: &str = "--expert-parallel needs MPI, and this build has none; install Open MPI and libclang \
    (on Debian: apt install openmpi-bin libopenmpi-dev libclang-dev), and then \
    `cargo install --path crates/moe-cli --features mpi`";

fn main() -> ExitCode {
    let command = match Options::try_parse() {
        Ok(options) => options.command.unwrap_or_else(|| Command::Run(Default::default())),
        Err(error) if error.use_stderr() => return fail(&options::first_paragraphs(&error), 2),
        Err(help) => help.exit(),
    };
    let out = &mut io::stdout().lock();
    let result = match command {
        Command::Devices => device::list(out),
        #[cfg(feature = "mpi")]
        Command::Run(options) if options.expert_parallel => parallel::run(&options, out),
        #[cfg(not(feature = "mpi"))]
        Command::Run(options) if options.expert_parallel => Err(WITHOUT_MPI.into()),
        Command::Run(options) => run::run(&options, out),
        Command::Inspect(options) => inspect::inspect(&options, out),
        Command::Bench(options) => bench::bench(&options, out),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, `head` for one, has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => fail(&error.to_string(), 1),
    }
}

fn fail(message: &str, status: u8) -> ExitCode {
    let line = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
    // With no standard error left, the status has to say it all.
    // It is one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all(format!("moekit: {}\n", printable(line)).as_bytes());
    ExitCode::from(status)
}
