//! Element types, layouts, and the tensors and views that pair them with a device's memory.

pub(crate) mod dtype;
pub(crate) mod layout;
pub(crate) mod owned;
pub(crate) mod read_only;
pub(crate) mod scratch;
pub(crate) mod view;
