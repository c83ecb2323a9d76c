//! The router's losses.

use moe_core::contract::{Device, LossOps, LossesBackwardRequest, LossesRequest, ScoredTokens};
use moe_core::{DType, Layout, Result};

use crate::launch::Launch;
use crate::ops::routing::SCORE_THREADS;
use crate::shader::{Source, sources};
use crate::{Wgpu, unsupported};

/// The workgroups that share the tokens, each with sums of its own.
fn max_parts(experts: usize) -> usize {
    ((1 << 18) / (experts + 1)).clamp(1, 2048)
}

impl Wgpu {
    fn score_tokens<'a>(
        &'a self,
        op: &'static str,
        sources: &[Source],
        tokens: &ScoredTokens<'a, Self>,
    ) -> Result<Launch<'a>> {
        let launch = self.launch(op, sources).with(sources!["losses/probabilities"]);
        Ok(launch
            .threads(SCORE_THREADS)
            .with_scores(op, tokens.logits, tokens.score)?
            .input("mask", tokens.mask))
    }
}

impl LossOps for Wgpu {
    fn losses_scratch(&self, experts: usize) -> Result<Vec<Layout>> {
        let columns = experts.saturating_add(1);
        Ok(vec![
            Layout::contiguous(DType::I32, &[columns])?,
            Layout::contiguous(DType::F32, &[max_parts(columns - 1), columns])?,
        ])
    }

    fn losses(&self, request: LossesRequest<'_, Self>) -> Result<()> {
        const OP: &str = "losses";
        let [new_counts, parts] = request.scratch.as_slice() else {
            return Err(unsupported(OP, "this scratch"));
        };
        let (new_counts, parts, counts, sums) =
            (new_counts.view(), parts.view(), request.counts.view(), request.sums.view());
        let (tokens, experts) = (request.tokens.logits.shape()[0], request.tokens.logits.shape()[1]);
        let part_count = max_parts(experts).min(tokens);
        self.batch(|| {
            self.fill(OP, "scratch", new_counts, 0)?;
            self.score_tokens(OP, sources!["losses/partial_sums"], &request.tokens)?
                .input("ids", request.ids)
                .update("counts", new_counts)
                .update("parts", parts)
                .number("tokens", tokens)
                .number("top_k", request.ids.shape()[1])
                .run(part_count)?;
            self.launch(OP, sources!["losses/totals"])
                .with_reductions()
                .input("new_counts", new_counts)
                .input("parts", parts)
                .output("counts", counts)
                .output("sums", sums)
                .number("part_count", part_count)
                .flag("add", request.add)
                .run(experts + 1)?;
            self.launch(OP, sources!["losses/finish", "losses/counts"])
                .with_reductions()
                .input("counts", counts)
                .input("sums", sums)
                .output("losses", request.losses.view())
                .number("expert_count", experts)
                .run(1)
        })
    }

    fn losses_backward(&self, request: LossesBackwardRequest<'_, Self>) -> Result<()> {
        self.score_tokens("losses_backward", sources!["losses/backward", "losses/counts"], &request.tokens)?
            .input("counts", request.counts)
            .output("out", request.out.view())
            .float("balance", request.factors[0])
            .float("z", request.factors[1])
            .run(request.tokens.logits.shape()[0])
    }
}
