//! A layer whose routed experts are spread over the ranks.

mod backward;
mod forward;
mod plan;
mod tape;

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use moe_core::internal::LayerSteps;
use moe_core::{Backend, Error, ErrorKind, Layer, Parameter, Result, Tensor, View, ViewMut};
use sha2::{Digest, Sha256};

use crate::agreement::{Statement, decode, encode, settle};
use crate::transfer::row_bytes;
use crate::{Collectives, OP, invalid};
use plan::Tables;
pub use tape::ParallelTape;

/// Weights are read back for their checksum in pieces of this many bytes.
const CHECKSUM_PIECE: usize = 16 << 20;

/// One rank's part of a [`Layer`]: the whole router and shared expert, and some of the routed experts.
///
/// Each rank brings its own tokens, any number of them. The results are those of one layer on the tokens of all
/// ranks in the order of the ranks, up to rounding.
///
/// Every rank must make the same passes in the same order. A pass that fails on one rank returns that error on all,
/// and the layer can be used again. Passes allocate and wait, because their sizes depend on the routing.
pub struct ParallelLayer<B: Backend> {
    shard: Layer<B>,
    collectives: Rc<dyn Collectives<B>>,
    tables: Tables<B>,
    /// The same on every rank, and different for another layer.
    fingerprint: String,
    forward_passes: Cell<u64>,
    bytes_sent: Cell<u64>,
}

impl<B: Backend> ParallelLayer<B> {
    /// Joins the ranks' shards, from [`Layer::shard`] or a checkpoint. Together they must hold each expert once, in
    /// the order of the ranks; [`share`](crate::Ranks::share) gives an even split.
    ///
    /// It fails on every rank if they differ in a size, a setting, or the weights of the router or the shared expert.
    pub fn new(shard: Layer<B>, collectives: Rc<dyn Collectives<B>>) -> Result<Self> {
        const STEP: &str = "`ParallelLayer::new`";
        let (held, steps) = (shard.held_experts(), LayerSteps(&shard));
        let statement = || {
            if let Some(part) = steps.missing_part() {
                let message = format!("the layer has {part}, which expert parallelism does not take");
                return Err(Error::new(ErrorKind::Unsupported, OP, message));
            }
            let top_k = shard.gate().top_k();
            if top_k > plan::MAX_TOP_K {
                let message =
                    format!("the gate chooses {top_k} experts, above the limit of {}", plan::MAX_TOP_K);
                return Err(Error::new(ErrorKind::Unsupported, OP, message));
            }
            let ([router, shared], mut terms) = (steps.replicated(), steps.settings());
            terms.push(("the router's weights", checksum(shard.device(), &router)?));
            terms.push(("the shared expert's weights", checksum(shard.device(), &shared)?));
            Ok((format!("{terms:?}"), Statement { terms, data: encode([held.start, held.end]) }))
        };
        let (terms, data) = settle(&*collectives, STEP, statement())?;
        let bounds = bounds(&decode(&data, 2)?, shard.router().shape()[0])?;
        let tables = Tables::new(shard.device(), &bounds, held);
        Ok(Self {
            tables: settle(&*collectives, STEP, tables.map(|tables| (tables, Statement::default())))?.0,
            fingerprint: in_words(Sha256::new_with_prefix(format!("{terms}{bounds:?}"))),
            shard,
            collectives,
            forward_passes: Cell::new(0),
            bytes_sent: Cell::new(0),
        })
    }

    /// This rank's weights and settings.
    pub fn shard(&self) -> &Layer<B> {
        &self.shard
    }

    /// See [`Layer::parameters_mut`]. Give the router and the shared expert the same update on every rank.
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = (Parameter, ViewMut<'_, B>)> {
        self.shard.parameters_mut()
    }

    /// See [`Layer::refresh_fp8_copies`].
    pub fn refresh_fp8_copies(&mut self) -> Result<()> {
        self.shard.refresh_fp8_copies()
    }

    /// See [`Layer::selection_bias_mut`]. Give it the same update on every rank.
    pub fn selection_bias_mut(&mut self) -> Option<ViewMut<'_, B>> {
        self.shard.selection_bias_mut()
    }

    /// The bytes of rows that this rank has sent to other ranks so far. Counts and summed gradients are not included.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.get()
    }

    /// [`settle`] with nothing to say.
    fn agree<T>(&self, step: &str, result: Result<T>) -> Result<T> {
        Ok(settle(&*self.collectives, step, result.map(|value| (value, Statement::default())))?.0)
    }

    /// Once every rank has its `inputs`, sends their rows, and returns those that came.
    fn exchange<T>(
        &self,
        step: &str,
        [received, sent]: [&[usize]; 2],
        inputs: Result<(Vec<Tensor<B>>, T)>,
    ) -> Result<(Vec<Tensor<B>>, T)> {
        let rows = received.iter().sum();
        let room = |x: &Tensor<B>| Tensor::empty(x.device(), x.dtype(), &[rows, x.shape()[1]]);
        let ready =
            inputs.and_then(|inputs| Ok((inputs.0.iter().map(room).collect::<Result<Vec<_>>>()?, inputs)));
        let (mut outputs, (inputs, rest)) = self.agree(step, ready)?;
        self.or_abort(self.collectives.all_to_all(&mut outputs, received, &inputs, sent))?;
        let away = sent.iter().sum::<usize>() - sent[self.collectives.rank()];
        self.bytes_sent.update(|bytes| bytes + (away * inputs.iter().map(row_bytes).sum::<usize>()) as u64);
        Ok((outputs, rest))
    }

    fn or_abort(&self, transfer: Result<()>) -> Result<()> {
        transfer.inspect_err(|error| self.collectives.abort(error))
    }
}

impl<B: Backend> fmt::Debug for ParallelLayer<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, held) = (self.collectives.rank(), self.shard.held_experts());
        write!(formatter, "ParallelLayer(rank {rank} of {}, experts {held:?})", self.collectives.size())
    }
}

/// Where each rank's experts start, and then `E`, from their ranges. An empty range may lie anywhere.
fn bounds(held: &[Vec<usize>], experts: usize) -> Result<Vec<usize>> {
    let (mut bounds, mut end, mut is_in_order) = (vec![0], 0, true);
    for range in held {
        if range[0] != range[1] {
            is_in_order &= range[0] == end;
            end = range[1];
        }
        bounds.push(end);
    }
    if !is_in_order || end != experts {
        let ranges: Vec<_> = held.iter().map(|range| range[0]..range[1]).collect();
        return Err(invalid(format!(
            "the ranks hold the experts {ranges:?}, expected each of {experts} once, in order"
        )));
    }
    Ok(bounds)
}

fn checksum<B: Backend>(device: &B, tensors: &[View<'_, B>]) -> Result<String> {
    let (mut hash, mut piece) = (Sha256::new(), Vec::new());
    for tensor in tensors {
        hash.update(format!("{tensor:?}"));
        let bytes = tensor.layout().element_count() * tensor.dtype().size();
        for start in (0..bytes).step_by(CHECKSUM_PIECE) {
            piece.resize(CHECKSUM_PIECE.min(bytes - start), 0);
            device.read(tensor.memory(), start, &mut piece)?;
            hash.update(&piece);
        }
    }
    Ok(in_words(hash))
}

fn in_words(hash: Sha256) -> String {
    let digits: String = hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("the checksum {digits}")
}
