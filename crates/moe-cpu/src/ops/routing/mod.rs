//! The router and the planner.

mod plan;
pub(crate) mod scores;
mod top_k;
mod top_k_backward;
mod weigh_choices;

use moe_core::Result;
use moe_core::contract::{
    Bounds, GroupsRequest, PlanRequest, RoutingOps, SequencesRequest, TopKBackwardRequest, TopKRequest,
    WeighChoicesRequest,
};

use crate::Cpu;
use crate::matrix::{Matrix, indices, indices_mut};
use crate::memory::zeroed;

impl RoutingOps for Cpu {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        top_k::top_k(self, request)
    }

    fn top_k_backward(&self, request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        top_k_backward::top_k_backward(self, request)
    }

    fn weigh_choices(&self, request: WeighChoicesRequest<'_, Self>) -> Result<()> {
        weigh_choices::weigh_choices(request)
    }

    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize {
        plan::scratch_length(pairs, experts)
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        plan::plan(request)
    }

    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()> {
        let (pairs, mut taken) = (request.ids.shape()[1].max(1), zeroed::<usize>(request.experts)?);
        for (out, ids) in indices_mut(request.out).chunks_mut(pairs).zip(indices(request.ids).chunks(pairs)) {
            for (out, &id) in out.iter_mut().zip(ids) {
                taken[id as usize] += 1;
                *out = if taken[id as usize] > request.capacity { -1 } else { id };
            }
            ids.iter().for_each(|&id| taken[id as usize] = 0);
        }
        Ok(())
    }

    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()> {
        let (bounds, rows, mut end) = (Matrix::new(request.bounds), request.rows as i64, 0);
        for (group, (start, length)) in
            indices_mut(request.starts).iter_mut().zip(indices_mut(request.lengths)).enumerate()
        {
            let bound = bounds.integer(0, group);
            let next = if request.kind == Bounds::Sizes { bound.saturating_add(end) } else { bound }
                .clamp(end, rows);
            (*start, *length, end) = (end as i32, (next - end) as i32, next);
        }
        Ok(())
    }
}
