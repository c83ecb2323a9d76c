//! The back end of a call, and the views that it takes.

use std::ops::Deref;

use moe_core::{Layout, Result, View, ViewMut};

use crate::{Array, Host, Place, invalid};

/// A device, and where the tensors of the call must be.
pub struct Call<B> {
    /// The back end, on the framework's stream if it has one.
    pub device: B,
    /// The device that it runs on.
    pub place: Place,
}

/// A tensor of the call, checked and borrowed as the back end's memory.
pub struct Lent<B: Host>(B::Borrowed, Layout);

impl<B: Host> Call<B> {
    /// Borrows the argument `name`.
    pub fn lend(&self, name: &str, tensor: &Array) -> Result<Lent<B>> {
        if tensor.place != self.place {
            return Err(invalid(format!(
                "`{name}` is on {}, but the other tensors are on {}",
                tensor.place, self.place
            )));
        }
        // SAFETY: the place was just checked, and the maker of an `Array` promises that it outlives a `Lent`.
        let memory = unsafe { self.device.borrow(tensor)? };
        View::<B>::new(&memory, tensor.layout)?;
        Ok(Lent(memory, tensor.layout))
    }

    /// Borrows the argument `name` if it was given.
    pub fn optional(
        &self,
        name: &str,
        tensor: &Option<impl Deref<Target = Array>>,
    ) -> Result<Option<Lent<B>>> {
        tensor.as_deref().map(|tensor| self.lend(name, tensor)).transpose()
    }
}

impl<B: Host> Lent<B> {
    /// For reading.
    pub fn view(&self) -> View<'_, B> {
        View::new(&*self.0, self.1).expect("`lend` checked it")
    }

    /// For writing.
    pub fn output(&mut self) -> Result<ViewMut<'_, B>> {
        B::expect_writes(&self.0);
        ViewMut::new(&mut *self.0, self.1)
    }
}
