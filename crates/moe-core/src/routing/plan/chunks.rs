//! A routing that reorders runs of rows.

use super::{CHECK, Routing};
use crate::internal::check::{INDICES, any, is};
use crate::{Backend, DType, Groups, Result, RoutingSpec, Tensor, View, convert_into, replicate, sort};

impl<B: Backend> Routing<B> {
    /// Cuts `tokens` tokens into chunks of `sizes`, and puts chunk `order[j]` in place `j`. Both are i32 or i64 `[C]`.
    ///
    /// [`gather`](crate::gather) then sorts the chunks, and [`scatter`](crate::scatter) is its inverse and its
    /// gradient. `K` is 1, and group `j` is the chunk in place `j`. Sizes are clamped as by
    /// [`Groups::from_device_sizes`], and tokens past the last chunk are dropped.
    pub fn from_chunks<'s, 'o>(
        device: &B,
        sizes: impl Into<View<'s, B>>,
        order: impl Into<View<'o, B>>,
        tokens: usize,
    ) -> Result<Self> {
        let (sizes, order) = (sizes.into(), order.into());
        let [chunks] = CHECK.tensor("sizes", sizes.layout(), INDICES, [any("chunks")])?;
        CHECK.tensor("order", order.layout(), INDICES, [is("chunks", chunks)])?;
        CHECK.that(chunks > 0, || "`sizes` has no chunks".into())?;
        CHECK.extent("`tokens`", tokens)?;

        // One more chunk takes the tokens that are left, and sends them to the id -1.
        let with_last = |values: View<'_, B>, last: i64| {
            let mut longer = Tensor::empty(device, values.dtype(), &[chunks + 1])?;
            let last = match values.dtype() {
                DType::I32 => Tensor::from_slice(device, &[last as i32], &[1])?,
                _ => Tensor::from_slice(device, &[last], &[1])?,
            };
            convert_into(device, longer.view_mut().narrow(0, 0, chunks)?, values)?;
            convert_into(device, longer.view_mut().narrow(0, chunks, 1)?, &last).map(|()| longer)
        };
        let groups = Groups::from_device_sizes(device, &with_last(sizes, tokens as i64)?, tokens)?;
        // Sorting inverts a permutation, and makes one of anything else.
        let bits = usize::BITS - (chunks - 1).leading_zeros();
        let places =
            with_last(sort(device, order, Some(bits))?.positions.view(), -1)?.reshape(&[1, chunks + 1])?;
        let ids = replicate(device, &places, &groups)?.reshape(&[tokens, 1])?;
        Self::new(device, &ids, RoutingSpec::new(chunks))
    }
}
