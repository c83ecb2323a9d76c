//! The list of tests for a back end, and the runner.

mod backward;
mod bounded;
mod cases;
mod compare;
mod data;
mod families;
mod known;
mod misuse;
mod operands;
mod placed;
mod products;
mod refusals;
mod sharing;
mod sparse;
mod transformer_engine;

use std::env;
use std::fmt::Debug;

use libtest_mimic::{Arguments, Completion, Trial};
use moe_core::{Error, ErrorKind};
use moe_sparse::SparseBackend;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

/// Any error fails a test: one from the back end, `Unsupported` included, or a mismatch.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A problem for one op, with fixed examples and a way to draw more.
trait Case: Clone + Debug + Send + 'static {
    const OP: &'static str;

    fn examples() -> Vec<(&'static str, Self)>;

    fn strategy() -> impl Strategy<Value = Self>;

    fn check<B: SparseBackend>(&self, device: &B) -> Outcome;
}

/// A test that is one function.
type Scenario<B> = (&'static str, fn(&B) -> Outcome);

struct Test {
    name: String,
    /// Why it does not run by default.
    ignored: Option<String>,
    run: Box<dyn FnOnce() -> Outcome + Send>,
}

/// Every test, for one device.
pub struct Suite {
    name: String,
    tests: Vec<Test>,
}

impl Suite {
    /// `name` starts each test's name, and its part before any `-` is what `MOEKIT_REQUIRE` lists.
    ///
    /// A `device` that could not be opened gives one ignored test, which shows the reason.
    pub fn new<B: SparseBackend>(name: &str, device: moe_core::Result<B>) -> Self {
        let mut suite = Self { name: name.into(), tests: Vec::new() };
        match device {
            Ok(device) => suite.add_all(&device),
            Err(error) => {
                let required = env::var("MOEKIT_REQUIRE").unwrap_or_default();
                let is_required =
                    required.split(',').any(|entry| name.split('-').next() == Some(entry.trim()));
                let ignored = (!is_required).then(|| error.to_string());
                suite.tests.push(Test {
                    name: format!("{name}::device"),
                    ignored,
                    run: Box::new(|| Err(error.into())),
                });
            }
        }
        suite
    }

    fn add_all<B: SparseBackend>(&mut self, device: &B) {
        self.add_case::<B, cases::TopK>(device);
        self.add_case::<B, cases::TopKBackward>(device);
        self.add_case::<B, cases::Losses>(device);
        self.add_case::<B, cases::Plan>(device);
        self.add_case::<B, cases::Maps>(device);
        self.add_case::<B, cases::Integers>(device);
        self.add_case::<B, cases::Replicate>(device);
        self.add_case::<B, cases::Convert>(device);
        self.add_case::<B, cases::Gather>(device);
        self.add_case::<B, cases::Combine>(device);
        self.add_case::<B, cases::PairDot>(device);
        self.add_case::<B, cases::Quantize>(device);
        self.add_case::<B, cases::Matmul>(device);
        self.add_case::<B, cases::Megablox>(device);
        self.add_case::<B, cases::PackedMatmul>(device);
        self.add_case::<B, cases::Activate>(device);
        self.add_case::<B, cases::Experts>(device);
        self.add_case::<B, cases::Layer>(device);
        for (name, case) in cases::Replicate::megablocks_grid() {
            self.add(device, "megablocks", &name, move |device| case.check(device));
        }
        for (name, case) in transformer_engine::grid() {
            self.add(device, "transformer_engine", &name, move |device| case.check(device));
        }
        self.add_scenarios(device, "known", known::all());
        self.add_scenarios(device, "families", families::all());
        self.add_scenarios(device, "refusals", refusals::all());
        self.add_scenarios(device, "misuse", misuse::all());
        self.add_scenarios(device, "sharing", sharing::all());
        sparse::add_all(self, device);
    }

    fn add_scenarios<B: SparseBackend>(&mut self, device: &B, family: &str, scenarios: Vec<Scenario<B>>) {
        for (name, scenario) in scenarios {
            self.add(device, family, name, scenario);
        }
    }

    fn add<B: SparseBackend>(
        &mut self,
        device: &B,
        family: &str,
        name: &str,
        test: impl FnOnce(&B) -> Outcome + Send + 'static,
    ) {
        let (device, name) = (device.clone(), format!("{}::{family}::{name}", self.name));
        let ignored = is_large(&name).then(|| "large".to_string());
        self.tests.push(Test { name, ignored, run: Box::new(move || test(&device)) });
    }

    fn add_case<B: SparseBackend, C: Case>(&mut self, device: &B) {
        for (name, case) in C::examples() {
            self.add(device, C::OP, name, move |device| case.check(device));
        }
        self.add(device, C::OP, "random", |device| {
            let config = Config {
                cases: setting("MOEKIT_CASES", 64)?,
                rng_seed: RngSeed::Fixed(setting("MOEKIT_SEED", 0)?.into()),
                max_shrink_iters: 64,
                failure_persistence: None,
                ..Config::default()
            };
            let check = |case: C| case.check(device).map_err(|error| TestCaseError::fail(error.to_string()));
            Ok(TestRunner::new(config).run(&C::strategy(), check).map_err(|error| error.to_string())?)
        });
    }

    /// Runs here and now the tests whose names contain `filter`, and returns the name and message of each that fails.
    #[doc(hidden)]
    pub fn failures(self, filter: &str) -> Vec<(String, String)> {
        let selected =
            self.tests.into_iter().filter(|test| test.ignored.is_none() && test.name.contains(filter));
        selected.filter_map(|test| (test.run)().err().map(|error| (test.name, error.to_string()))).collect()
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with("_slow")
}

/// A large test that the device has no room for shows as ignored, with the device's refusal.
fn complete(outcome: Outcome, is_large: bool) -> Outcome<Completion> {
    let Err(error) = outcome else { return Ok(Completion::Completed) };
    match error.downcast_ref().map(Error::kind) {
        Some(ErrorKind::OutOfMemory) if is_large => Ok(Completion::ignored_with(error)),
        _ => Err(error),
    }
}

fn setting(name: &str, default: u32) -> Outcome<u32> {
    env::var(name).map_or(Ok(default), |text| {
        Ok(text.parse().map_err(|_| format!("{name} is `{text}`, not a number"))?)
    })
}

/// Runs `suites` as `cargo test` would, with its filters and flags, and ends the process.
pub fn run(suites: impl IntoIterator<Item = Suite>) -> ! {
    let arguments = Arguments::from_args();
    let trials = suites.into_iter().flat_map(|suite| suite.tests).map(|Test { name, ignored, run }| {
        // The reason follows the name, except for a runner that lists tests and then asks for each by name.
        let reason = ignored.as_ref().filter(|_| !arguments.list && !arguments.exact);
        let title = reason.map_or(name.clone(), |reason| format!("{name} ({reason})"));
        Trial::ignorable_test(title, move || Ok(complete(run(), is_large(&name))?))
            .with_ignored_flag(ignored.is_some())
    });
    libtest_mimic::run(&arguments, trials.collect()).exit()
}

#[test]
fn only_a_large_test_may_lack_room() {
    let end = |kind, is_large| complete(Err(Error::new(kind, "allocate", "refused").into()), is_large);
    assert!(matches!(end(ErrorKind::OutOfMemory, true), Ok(Completion::Ignored { reason: Some(_) })));
    assert!(end(ErrorKind::OutOfMemory, false).is_err());
    assert!(end(ErrorKind::Device, true).is_err());
}
