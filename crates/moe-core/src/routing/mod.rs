//! From logits to groups of rows: the router's rule, its choices, the routing plan and the auxiliary losses.

pub(crate) mod gate;
pub(crate) mod groups;
pub(crate) mod losses;
pub(crate) mod plan;
pub(crate) mod top_k;
