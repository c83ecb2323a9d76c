//! The router and the planner.

mod plan;
mod top_k;

use moe_core::Result;
use moe_core::contract::{PlanRequest, RoutingOps, TopKRequest};

use crate::Cpu;

impl RoutingOps for Cpu {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        top_k::top_k(self, request)
    }

    fn plan_scratch_length(&self, _pairs: usize, experts: usize) -> usize {
        experts
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        plan::plan(request)
    }
}
