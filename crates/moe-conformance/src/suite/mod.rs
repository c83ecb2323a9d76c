//! The list of tests for a back end, and the runner.

mod backward;
mod block_parts;
mod bounded;
mod cases;
mod compare;
mod data;
mod families;
mod fp8_mode;
mod int8_mode;
mod known;
mod lora_operands;
mod misuse;
mod non_finite;
mod operands;
mod placed;
mod products;
mod quantized;
mod refusals;
mod rounded_rows;
mod sharing;
mod sparse;
mod strides;
mod transformer_engine;

use std::env;
use std::fmt::Debug;

use libtest_mimic::{Arguments, Completion, Trial};
use moe_core::{Backend, Error, ErrorKind};
use moe_sparse::SparseBackend;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

/// Any error fails a test: one from the back end, `Unsupported` included, or a mismatch.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A problem for one op, with fixed examples and a way to draw more.
trait Case: Clone + Debug + Send + 'static {
    const OP: &'static str;

    fn examples() -> Vec<(&'static str, Self)>;

    /// More examples, made from a table so that no entry of it is left out.
    fn grid() -> Vec<(String, Self)> {
        Vec::new()
    }

    fn strategy() -> impl Strategy<Value = Self>;
}

const SHRINK_STEPS: u32 = 64;

/// A test that is one function.
type Scenario<B> = (&'static str, fn(&B) -> Outcome);

struct Test {
    name: String,
    /// Why it does not run by default.
    ignored: Option<String>,
    /// It takes the most steps by which to shrink a random case that fails.
    run: Box<dyn FnOnce(u32) -> Outcome + Send>,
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
        Self::with(name, device, |suite, device| {
            suite.add_dense(device);
            sparse::add_all(suite, device);
        })
    }

    /// [`new`](Self::new) for a back end that has no sparse ops.
    pub fn without_sparse<B: Backend>(name: &str, device: moe_core::Result<B>) -> Self {
        Self::with(name, device, Self::add_dense)
    }

    /// Keeps the tests whose names contain `word`, and that of a device which could not be opened.
    #[must_use]
    pub fn only(mut self, word: &str) -> Self {
        let device = format!("{}::device", self.name);
        self.tests.retain(|test| test.name.contains(word) || test.name == device);
        self
    }

    fn with<B>(name: &str, device: moe_core::Result<B>, add_tests: fn(&mut Self, &B)) -> Self {
        let mut suite = Self { name: name.into(), tests: Vec::new() };
        match device {
            Ok(device) => add_tests(&mut suite, &device),
            Err(error) => {
                let required = env::var("MOEKIT_REQUIRE").unwrap_or_default();
                let is_required =
                    required.split(',').any(|entry| name.split('-').next() == Some(entry.trim()));
                let ignored = (!is_required).then(|| error.to_string());
                suite.tests.push(Test {
                    name: format!("{name}::device"),
                    ignored,
                    run: Box::new(|_| Err(error.into())),
                });
            }
        }
        suite
    }

    fn add_dense<B: Backend>(&mut self, device: &B) {
        self.add_case(device, cases::TopK::check);
        self.add_case(device, cases::TopKBackward::check);
        self.add_case(device, cases::WeighChoices::check);
        self.add_case(device, cases::Losses::check);
        self.add_case(device, cases::Plan::check);
        self.add_case(device, cases::Maps::check);
        self.add_case(device, cases::Integers::check);
        self.add_case(device, cases::Replicate::check);
        self.add_case(device, cases::Convert::check);
        self.add_case(device, cases::Gather::check);
        self.add_case(device, cases::Combine::check);
        self.add_case(device, cases::PairDot::check);
        self.add_case(device, cases::Quantize::check);
        self.add_case(device, cases::Matmul::check);
        self.add_case(device, cases::Megablox::check);
        self.add_case(device, cases::PackedMatmul::check);
        self.add_case(device, cases::Activate::check);
        self.add_case(device, cases::Norm::check);
        self.add_case(device, cases::Experts::check);
        self.add_case(device, cases::Composite::check);
        // On any other back end these would repeat the cases of `Experts`.
        if cases::Repacked::applies_to(device) {
            self.add_case(device, cases::Repacked::check);
        }
        self.add_case(device, cases::Lora::check);
        self.add_case(device, cases::Dequantize::check);
        self.add_case(device, cases::Router::check);
        self.add_case(device, cases::Layer::check);
        for (name, case) in cases::Replicate::megablocks_grid() {
            self.add(device, "megablocks", &name, move |device| case.check(device));
        }
        for (name, case) in transformer_engine::grid() {
            self.add(device, "transformer_engine", &name, move |device| case.check(device));
        }
        self.add_scenarios(device, "known", known::all());
        self.add_scenarios(device, "families", families::all());
        self.add_scenarios(device, "block_parts", block_parts::all());
        self.add_scenarios(device, "refusals", refusals::all());
        self.add_scenarios(device, "misuse", misuse::all());
        self.add_scenarios(device, "sharing", sharing::all());
        self.add_scenarios(device, "strides", strides::all());
        non_finite::add_all(self, device);
        fp8_mode::add_all(self, device);
        int8_mode::add_all(self, device);
    }

    fn add_scenarios<B: Backend>(&mut self, device: &B, family: &str, scenarios: Vec<Scenario<B>>) {
        for (name, scenario) in scenarios {
            self.add(device, family, name, scenario);
        }
    }

    fn add<B: Backend>(
        &mut self,
        device: &B,
        family: &str,
        name: &str,
        test: impl FnOnce(&B) -> Outcome + Send + 'static,
    ) {
        let device = device.clone();
        self.push(family, name, Box::new(move |_| test(&device)));
    }

    fn push(&mut self, family: &str, name: &str, run: Box<dyn FnOnce(u32) -> Outcome + Send>) {
        let name = format!("{}::{family}::{name}", self.name);
        self.tests.push(Test { ignored: is_large(&name).then(|| "large".to_string()), name, run });
    }

    fn add_case<B: Backend, C: Case>(&mut self, device: &B, check: fn(&C, &B) -> Outcome) {
        let examples = C::examples().into_iter().map(|(name, case)| (name.to_string(), case));
        for (name, case) in examples.chain(C::grid()) {
            self.add(device, C::OP, &name, move |device| check(&case, device));
        }
        let device = device.clone();
        let random = move |max_shrink_iters| {
            let config = Config {
                cases: setting("MOEKIT_CASES", 64)?,
                rng_seed: RngSeed::Fixed(setting("MOEKIT_SEED", 0)?.into()),
                max_shrink_iters,
                failure_persistence: None,
                ..Config::default()
            };
            let check =
                |case: C| check(&case, &device).map_err(|error| TestCaseError::fail(error.to_string()));
            Ok(TestRunner::new(config).run(&C::strategy(), check).map_err(|error| error.to_string())?)
        };
        self.push(C::OP, "random", Box::new(random));
    }
}

/// Runs the tests whose names contain `filter`, as the result is read, and gives the name and message of each
/// that fails. It lets a test of the suite itself stop at the first.
pub fn failures(suite: Suite, filter: &str) -> impl Iterator<Item = (String, String)> {
    let selected =
        suite.tests.into_iter().filter(move |test| test.ignored.is_none() && test.name.contains(filter));
    selected.filter_map(|test| (test.run)(0).err().map(|error| (test.name, error.to_string())))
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
        Trial::ignorable_test(title, move || Ok(complete(run(SHRINK_STEPS), is_large(&name))?))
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
