use moe_core::{DType, Tensor};
use moe_cpu::Cpu;
use moe_sparse::*;
use ndarray::{Array2, Array3};
use proptest::prelude::*;

use super::oracle::{Expected, Oracle, turned};
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::compare::{F32_STEP, expect};
use crate::suite::data::{WIDE_FLOATS, dtypes};
use crate::suite::placed::{Placement, download, run_twice, upload};
use crate::suite::{Case, Outcome};

/// All that a sparse tensor does besides products and the softmax.
#[derive(Clone, Copy, Debug)]
pub struct Tensors {
    sparsity: Sparsity,
    /// Of two operands and a result, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
}

impl Case for Tensors {
    const OP: &'static str = "sparse_tensors";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |(name, sparsity)| {
            (name, Self { sparsity, dtypes: [DType::F32; 3], placements: [Placement::Packed; 3] })
        };
        let binary_ops = ("xformers_binary_ops", Sparsity::csr(8, [64, 64], 0.5));
        Sparsity::xformers(0.2).into_iter().chain([binary_ops]).chain(Sparsity::awkward()).map(case).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (Sparsity::strategy(), dtypes(&WIDE_FLOATS), Placement::strategy())
            .prop_map(|(sparsity, dtypes, placements)| Self { sparsity, dtypes, placements })
    }
}

impl Tensors {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let ((pattern, oracle), mut random) =
            (self.sparsity.build(device)?, Random::new(self.sparsity.seed ^ 2));
        let [mut a, b] = [0, 1].map(|operand| oracle.random_values(&mut random, self.dtypes[operand], 1.0));
        // So that the pattern can be found again from the values.
        a.mapv_inplace(|value| if value == 0.0 { 1.0 } else { value });
        let tensor = oracle.tensor(&pattern, self.dtypes[0], &a)?;
        self.check_arithmetic(device, &pattern, &oracle, [&a, &b])?;
        self.check_dense(device, &tensor, &oracle, &a)?;
        self.check_patterns(device, &tensor, &mut random)?;
        self.check_copies(device, &tensor, &mut random)
    }

    fn check_arithmetic<B: SparseBackend>(
        &self,
        device: &B,
        pattern: &Pattern<B>,
        oracle: &Oracle,
        [a, b]: [&Array2<f64>; 2],
    ) -> Outcome {
        let Self { dtypes, placements, .. } = *self;
        let placed_a = oracle.place_values(device, dtypes[0], a, placements[0])?;
        let placed_b = oracle.place_values(device, dtypes[1], b, placements[1])?;
        // An equal pattern will do: it need not be the same one.
        let left = SparseView::new(pattern, placed_a.view())?;
        let right = SparseView::new(&pattern.to_device(device)?, placed_b.view())?;
        let shape = oracle.values_shape();
        let results =
            run_twice(device, [(dtypes[2], &shape[..], placements[2]); 3], |[sum, product, scaled]| {
                add_into(device, sum, &left, &right)?;
                mul_into(device, product, &left, &right)?;
                scale_into(device, scaled, &left, -0.75)
            })?;
        let owned = [add(device, &left, &right)?, mul(device, &left, &right)?, scale(device, &left, -0.75)?];
        for (index, (name, values)) in
            [("a + b", a + b), ("a * b", a * b), ("-0.75 * a", a * -0.75)].into_iter().enumerate()
        {
            let expected = Expected { slack: values.abs() * F32_STEP, values };
            expected.check(name, dtypes[2], &results[index])?;
            expected.check(name, dtypes[0], &download(device, owned[index].values())?)?;
        }
        Ok(())
    }

    fn check_dense<B: SparseBackend>(
        &self,
        device: &B,
        tensor: &SparseTensor<B>,
        oracle: &Oracle,
        values: &Array2<f64>,
    ) -> Outcome {
        let (Self { dtypes, placements, .. }, pattern) = (*self, tensor.pattern());
        let (placed, expected) = (
            oracle.place_values(device, dtypes[0], values, placements[0])?,
            Expected::exactly(oracle.to_dense(values)),
        );
        let view = SparseView::new(pattern, placed.view())?;
        let [dense] = run_twice(device, [(dtypes[2], &tensor.shape(), placements[2])], |[out]| {
            to_dense_into(device, out, &view)
        })?;
        expected.check("dense", dtypes[2], &dense)?;

        let (transposed, copy) = (view.transpose()?, tensor.transpose()?);
        for (name, own) in [("a transposed view", &transposed), ("a transposed copy", &copy.view())] {
            expected.check(name, DType::F32, &download(device, turned(to_dense(device, own)?.view())?)?)?;
        }
        expect(
            SparseTensor::from_view(transposed, dtypes[0])?.equals(&copy)?,
            "a copy of a transposed view is the transpose",
        )?;
        expect(copy.transpose()?.equals(tensor)?, "two transposes change nothing")?;

        // Sampling must not let in what lies between the entries.
        let mut surrounded = Array3::from_elem(expected.values.dim(), f64::NAN);
        values
            .indexed_iter()
            .for_each(|((batch, element), &value)| surrounded[oracle.dense_index(batch, element)] = value);
        let placed = oracle.place_dense(device, dtypes[0], &surrounded, placements[1])?;
        let out = (dtypes[2], &oracle.values_shape()[..], placements[2]);
        let [sampled] = run_twice(device, [out], |[out]| sample_into(device, out, placed.view(), pattern))?;
        Expected::exactly(values.clone()).check("sampled", dtypes[2], &sampled)?;

        let placed = oracle.place_dense(device, dtypes[0], &expected.values, placements[1])?;
        let found = SparseTensor::from_dense(device, placed.view(), pattern.format())?;
        expect(oracle.batch == 0 || found.equals(tensor)?, "`from_dense` undoes `to_dense`")
    }

    fn check_patterns<B: SparseBackend>(
        &self,
        device: &B,
        tensor: &SparseTensor<B>,
        random: &mut Random,
    ) -> Outcome {
        let (pattern, lines) = (tensor.pattern(), self.sparsity.lines());
        let places =
            lines.iter().enumerate().flat_map(|(line, own)| own.iter().map(move |&column| [line, column]));
        let coordinates: Vec<_> = places.collect();
        expect(pattern.coordinates().eq(coordinates.iter().copied()), "coordinates are in order")?;
        let (mask, mut flags) = (pattern.to_mask()?, Array2::zeros((lines.len(), self.sparsity.grid[1])));
        coordinates.iter().for_each(|&place| flags[place] = 1.0);
        Expected::exactly(flags).check("mask", DType::F32, &download(device, &mask)?)?;
        if pattern.format() != Format::Csr {
            return expect(
                &Pattern::from_layout(device, &mask, pattern.format().block())? == pattern,
                "a layout gives its pattern",
            );
        }
        expect(&Pattern::from_mask(device, &mask, Format::Csr)? == pattern, "a mask gives its pattern")?;

        let order: Vec<usize> =
            random.permutation(coordinates.len()).into_iter().map(|entry| entry as usize).collect();
        let shuffled: Vec<_> = order.iter().map(|&entry| coordinates[entry]).collect();
        let values = download(device, tensor.values())?.select(ndarray::Axis(1), &order);
        let values: Tensor<B> = upload(device, tensor.dtype(), &values, values.shape())?;
        let rebuilt = SparseTensor::from_coordinates(device, self.sparsity.grid, &shuffled, &values)?;
        expect(rebuilt.equals(tensor)?, "coordinates may come in any order")
    }

    fn check_copies<B: SparseBackend>(
        &self,
        device: &B,
        tensor: &SparseTensor<B>,
        random: &mut Random,
    ) -> Outcome {
        let (mut copy, on_host) = (tensor.try_clone()?, tensor.to_device(&Cpu::new())?);
        expect(copy.equals(tensor)? && on_host.equals(tensor)?, "copies are equal")?;
        expect(on_host.to_device(device)?.equals(tensor)?, "a tensor comes back from another back end")?;
        scale_into(device, copy.values_mut(), tensor, 2.0)?;
        let is_empty = tensor.values().shape().contains(&0);
        expect(copy.equals(tensor)? == is_empty && on_host.equals(tensor)?, "a copy has values of its own")?;

        let folder = tempfile::tempdir()?;
        tensor.save(folder.path().join("tensor"))?;
        expect(
            SparseTensor::load(device, folder.path().join("tensor"))?.equals(tensor)?,
            "a file holds its tensor",
        )?;

        let (pattern, oracle) = Sparsity { seed: self.sparsity.seed ^ 1, ..self.sparsity }.build(device)?;
        let other =
            oracle.tensor(&pattern, tensor.dtype(), &oracle.random_values(random, tensor.dtype(), 1.0))?;
        copy.assign(&other)?;
        expect(copy.equals(&other)? && copy.pattern() == &pattern, "assignment takes the pattern too")
    }
}
