//! Noting the kernels that some work would launch, to compile them side by side.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use moe_core::Result;
use moe_core::contract::Rehearsal;
use moe_core::internal::on_every_core;

use crate::Cuda;
use crate::jit::Kernel;

type Load = Box<dyn FnOnce(&Cuda) -> Result<()> + Send>;

#[derive(Default)]
struct Notes {
    /// For each type of kernel, the set of its values that have been noted.
    seen: HashMap<TypeId, Box<dyn Any>>,
    loads: Vec<Load>,
}

thread_local! {
    /// Set while this thread rehearses. Other threads go on launching.
    static NOTES: RefCell<Option<Notes>> = const { RefCell::new(None) };
}

/// Ends this thread's rehearsal, even if the work panics.
struct Rehearsing;

impl Drop for Rehearsing {
    fn drop(&mut self) {
        NOTES.take();
    }
}

/// Notes `kernel` if this thread is rehearsing, and returns whether it is.
pub(super) fn note<K: Kernel>(kernel: K) -> bool {
    let add = |Notes { seen, loads }: &mut Notes| {
        let family = seen.entry(TypeId::of::<K>()).or_insert_with(|| Box::new(HashSet::<K>::new()));
        if family.downcast_mut::<HashSet<K>>().expect("a family has the type of its key").insert(kernel) {
            loads.push(Box::new(move |cuda| cuda.load(kernel)));
        }
    };
    // A tensor in another thread-local value may be used as the thread ends.
    NOTES.try_with(|notes| notes.borrow_mut().as_mut().map(add).is_some()).unwrap_or(false)
}

impl Cuda {
    pub(super) fn compile_for(&self, rehearsal: Rehearsal<'_>) -> Result<()> {
        self.refuse_in_capture("precompile")?;
        NOTES.set(Some(Notes::default()));
        let _rehearsing = Rehearsing;
        rehearsal.run()?;
        let notes = NOTES.take().unwrap_or_default();
        on_every_core(notes.loads, |load| load(self))
    }
}
