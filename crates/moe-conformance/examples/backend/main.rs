//! A whole back end in plain loops, to start your own from, and the conformance suite run on it.
//!
//! `cargo run --example backend -- gather` runs the tests whose names contain `gather`.

mod simple;

use moe_conformance::{Suite, run};

fn main() {
    // A back end without `SparseOps` takes `Suite::without_sparse` instead.
    run([Suite::new("simple", Ok(simple::Simple))]);
}
