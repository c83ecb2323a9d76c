//! A back end in host memory with only the required methods, and a switch for faults.

use moe_core::contract::*;
use moe_core::*;
use moe_cpu::{Cpu, CpuBuffer, reference};
use ndarray::Array2;

use crate::host::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    HigherIdWinsTies,
    IdsCutTo32Bits,
    UnstablePlan,
    UnusedRowsUnwritten,
    DroppedPairsTimesZero,
    SumsInBf16,
    ScalesIgnored,
    StridesIgnored,
    WritesPastTheEnd,
    OperandsInTf32,
    LastInputSkipped,
    Irreproducible,
    NoF16,
    EndBitIgnored,
    ScalesLeftOutOfDots,
    NeverAdds,
    BiasGradientUnweighted,
    GeluGradientByTanh,
    LossGradientLost,
    PaddingCounted,
    LastEntriesDropped,
    SourcesIgnored,
    CausalByBlocks,
    DecodedToBf16,
}

#[derive(Clone, Copy, Debug)]
pub struct Naive(pub Fault);

impl Naive {
    fn real_values(&self, x: Scaled<'_, Naive>) -> Array2<f32> {
        let mut values = floats(x.values);
        if let Some(scales) = x.scales.map(floats).filter(|_| self.0 != Fault::ScalesIgnored) {
            values
                .indexed_iter_mut()
                .for_each(|((row, column), value)| *value *= scales[[row, column / SCALE_BLOCK]]);
        }
        values
    }
}

impl Device for Naive {
    type Memory = [u8];
    type Buffer = CpuBuffer;

    fn description(&self) -> String {
        format!("{:?}", self.0)
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CpuBuffer> {
        Cpu::new().allocate_zeroed(bytes)
    }

    fn write(&self, memory: &mut [u8], offset: usize, bytes: &[u8]) -> Result<()> {
        Cpu::new().write(memory, offset, bytes)
    }

    fn read(&self, memory: &[u8], offset: usize, bytes: &mut [u8]) -> Result<()> {
        Cpu::new().read(memory, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

impl RoutingOps for Naive {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        let mut logits = floats(request.logits).mapv(f64::from);
        if self.0 == Fault::HigherIdWinsTies {
            logits.indexed_iter_mut().for_each(|((_, expert), logit)| *logit += 1e-12 * expert as f64);
        }
        let bias =
            request.bias.map(|bias| floats(bias.broadcast(&[1, logits.ncols()]).unwrap()).mapv(f64::from));
        let (ids, weights) =
            reference::top_k(logits.view(), request.rule.into(), bias.as_ref().map(|bias| bias.row(0)))?;
        store_integers(request.experts, ids);
        store(request.weights, &weights.mapv(|weight| weight as f32))
    }

    fn top_k_backward(&self, request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        let (gradient, logits, ids) =
            (floats(request.gradient), floats(request.logits), integer_matrix(request.experts));
        let mut out =
            reference::top_k_backward(gradient.view(), logits.view(), ids.view(), request.rule.into())?;
        request
            .base
            .iter()
            .filter(|_| self.0 != Fault::LossGradientLost)
            .for_each(|&base| out += &floats(base));
        store(request.out, &out)
    }

    fn plan_scratch_length(&self, _pairs: usize, _experts: usize) -> usize {
        0
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        let ids_of = |choices: View<'_, Self>, id: &dyn Fn(usize, i64) -> i64| {
            let mut ids = integer_matrix(choices);
            ids.indexed_iter_mut().for_each(|((_, column), entry)| *entry = id(column, *entry));
            reference::plan(ids.view(), request.rule.into())
        };
        let plan = match request.choices {
            Choices::Ids(ids) if self.0 == Fault::IdsCutTo32Bits => ids_of(ids, &|_, id| (id as i32).into()),
            Choices::Ids(ids) => ids_of(ids, &|_, id| id),
            Choices::Mask(mask) => ids_of(mask, &|expert, set| if set == 0 { -1 } else { expert as i64 }),
            Choices::Sorted { indices, bins } => {
                reference::plan_from_indices(&integers(indices), &integers(bins), 1, request.rule.into())
            }
            _ => panic!("unknown choices"),
        }?;
        let mut pair_of_row = plan.pair_of_row().to_vec();
        if self.0 == Fault::UnstablePlan {
            plan.groups().iter().for_each(|rows| pair_of_row[rows.clone()].reverse());
        }
        let index = |index: &Option<usize>| index.map_or(-1, |index| index as i64);
        store_integers(request.out.row_of_pair, plan.row_of_pair().iter().map(index));
        store_integers(request.out.pair_of_row, pair_of_row.iter().map(index));
        store_integers(request.out.starts, plan.groups().iter().map(|rows| rows.start as i64));
        store_integers(request.out.lengths, plan.groups().iter().map(|rows| rows.len() as i64));
        store_integers(request.out.counts, plan.counts().iter().map(|&count| count as i64));
        Ok(())
    }

    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()> {
        let ids = integer_matrix(request.ids);
        let kept = ids.indexed_iter().map(|((sequence, pair), &id)| {
            let earlier = ids.row(sequence).iter().take(pair).filter(|&&other| other == id).count();
            if earlier < request.capacity { id } else { -1 }
        });
        store_integers(request.out, kept);
        Ok(())
    }

    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()> {
        let mut ends = vec![0i64];
        for bound in integers(request.bounds) {
            let last = ends[ends.len() - 1];
            ends.push(
                bound
                    .saturating_add(if request.kind == Bounds::Sizes { last } else { 0 })
                    .clamp(last, request.rows as i64),
            );
        }
        store_integers(request.lengths, ends.windows(2).map(|pair| pair[1] - pair[0]));
        store_integers(request.starts, ends);
        Ok(())
    }
}

impl PermuteOps for Naive {
    fn convert(&self, mut request: ConvertRequest<'_, Self>) -> Result<()> {
        let x = request.x.values;
        if self.0 == Fault::StridesIgnored {
            request.x.values = View::new(
                x.memory(),
                Layout::strided(x.dtype(), x.shape(), &[x.shape()[1], 1], x.layout().byte_offset())?,
            )?;
        }
        if !x.dtype().is_float() {
            return convert_into(&Cpu::new(), on_cpu_mut(request.out.values), on_cpu(x));
        }
        store_scaled(request.out, self.real_values(request.x))
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let PermuteRequest { mut out, x, weights, routing, .. } = request;
        let (pairs, top_k) = (integers(routing.pair_of_row()), routing.top_k());
        let used =
            pairs.iter().enumerate().filter_map(|(row, &pair)| Some((row, usize::try_from(pair).ok()?)));
        if !x.values.dtype().is_float() {
            let zeros = Tensor::zeros(self, x.values.dtype(), out.values.shape())?;
            convert_into(self, &mut out.values, &zeros)?;
            return used.into_iter().try_for_each(|(row, pair)| {
                convert_into(self, out.values.view_mut().select(row)?, x.values.select(pair / top_k)?)
            });
        }
        let (x, weights) = (self.real_values(x), weights.map(floats));
        let mut rows = if self.0 == Fault::UnusedRowsUnwritten {
            floats(out.values.view())
        } else {
            Array2::zeros((pairs.len(), x.ncols()))
        };
        for (row, pair) in used {
            let weight = weights.as_ref().map_or(1.0, |weights| weights[[pair / top_k, pair % top_k]]);
            rows.row_mut(row).assign(&(&x.row(pair / top_k) * weight));
        }
        store_scaled(out, rows)
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let PermuteRequest { out, x, weights, routing, .. } = request;
        let (rows, weights, top_k) = (self.real_values(x), weights.map(floats), routing.top_k());
        let mut sums = Array2::zeros((routing.tokens(), rows.ncols()));
        if request.add && self.0 != Fault::NeverAdds {
            sums = floats(out.values.view());
        }
        for (pair, row) in integers(routing.row_of_pair()).into_iter().enumerate() {
            let mut sum = sums.row_mut(pair / top_k);
            if row >= 0 {
                let weight = weights.as_ref().map_or(1.0, |weights| weights[[pair / top_k, pair % top_k]]);
                sum.scaled_add(weight, &rows.row(row as usize));
            } else if self.0 == Fault::DroppedPairsTimesZero && rows.nrows() > 0 {
                sum.scaled_add(0.0, &rows.row(rows.nrows() - 1));
            }
            if self.0 == Fault::SumsInBf16 {
                sum.mapv_inplace(|value| bf16::from_f32(value).to_f32());
            }
        }
        store_scaled(out, sums)
    }

    fn pair_dot(&self, mut request: PairDotRequest<'_, Self>) -> Result<()> {
        if self.0 == Fault::ScalesLeftOutOfDots {
            request.rows.scales = None;
        }
        let (rows, tokens, row_of_pair) = (
            self.real_values(request.rows),
            self.real_values(request.tokens),
            integer_matrix(request.routing.row_of_pair()),
        );
        let dot = |pair: (usize, usize)| {
            usize::try_from(row_of_pair[pair])
                .map_or(0.0, |row| (&rows.row(row) * &tokens.row(pair.0)).mapv(f64::from).sum())
        };
        store(request.out, &Array2::from_shape_fn(row_of_pair.dim(), dot).mapv(|dot| dot as f32))
    }

    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()> {
        let mut scales =
            Array2::from_elem((request.out.shape()[0], request.out.shape()[1]), f32::MIN_POSITIVE);
        for ((row, column), value) in floats(request.x).indexed_iter().filter(|(_, value)| value.is_finite())
        {
            let scale = &mut scales[if request.whole_tensor { [0, 0] } else { [row, column / SCALE_BLOCK] }];
            *scale = scale.max(value.abs() / request.largest);
        }
        store(request.out, &scales)
    }
}

impl IndexOps for Naive {
    fn sort_scratch(&self, _dtype: DType, _length: usize) -> Result<Vec<Layout>> {
        Ok(Vec::new())
    }

    fn sort(&self, request: SortRequest<'_, Self>) -> Result<()> {
        let (keys, is_signed) =
            (integers(request.keys), request.bits == 8 * request.keys.dtype().size() as u32);
        let order =
            reference::sort(&keys, (!is_signed && self.0 != Fault::EndBitIgnored).then_some(request.bits));
        store_integers(request.sorted, order.iter().map(|&position| keys[position]));
        store_integers(request.positions, order.iter().map(|&position| position as i64));
        Ok(())
    }

    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()> {
        let counts = reference::histogram(integer_matrix(request.x).view(), request.out.shape()[1]);
        store_integers(request.out, counts);
        Ok(())
    }

    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        store_integers(request.out, reference::cumsum(integer_matrix(request.x).view(), inclusive));
        Ok(())
    }

    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        store_integers(
            request.out,
            reference::round_up(integer_matrix(request.x).view(), multiple as usize)?,
        );
        Ok(())
    }

    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()> {
        let x = integers(request.x);
        store_integers(
            request.out,
            integers(request.indices).into_iter().map(|index| x.get(index as usize).copied().unwrap_or(0)),
        );
        Ok(())
    }

    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let bits = integer_matrix(request.x).mapv(|bits| bits as f64);
        let spread = reference::replicate(bits.view(), &ranges(request.groups), request.groups.rows())?;
        store_integers(request.out, spread.mapv(|bits| bits as i64));
        Ok(())
    }

    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        store(request.out, &reference::replicate_backward(floats(request.x).view(), &ranges(request.groups))?)
    }
}
