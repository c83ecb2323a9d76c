//! A case's data, and the check of its results against the reference.
//!
//! The backward pass is checked from the device's own output and log-sum-exp. A kernel may round the probabilities and
//! the scores' gradients to the tensors' dtype before it multiplies by them. All else is f32.

use moe_core::DType;
use moe_cpu::reference::sparse;
use ndarray::{Array, Array1, Array2, Array4, ArrayD, ArrayView1, ArrayView2, Axis, Ix3, Ix4, s};

use super::scenes::{Data, Fused};
use crate::random::Random;
use crate::suite::Outcome;
use crate::suite::compare::{
    F32_STEP, FUNCTION_ERROR, expect, expect_close, expect_close_in_norm, rounding_error, sum_error,
};
use crate::suite::data::round;

const NAMES: [&str; 4] = ["out", "grad_queries", "grad_keys", "grad_values"];

pub struct Problem<'a> {
    case: &'a Fused,
    pub lines: Vec<Vec<usize>>,
    /// The queries, keys, values and gradient, before any NaN is put in.
    inputs: [Array4<f64>; 4],
    scale: f64,
}

/// What one head of a result should be.
struct Expected {
    values: Array2<f64>,
    /// The sum of its terms' bounds, and of their squares.
    slack: Array2<f64>,
    squares: Array2<f64>,
    /// The rows that a NaN may reach.
    harmed: Vec<bool>,
}

impl Expected {
    fn like(matrix: ArrayView2<'_, f64>) -> Self {
        let [values, slack, squares] = [(); 3].map(|()| Array2::zeros(matrix.dim()));
        Self { values, slack, squares, harmed: vec![false; matrix.nrows()] }
    }

    /// Allows for these `rows` being weighted sums of those of `x`, with weights that are off by up to `errors`.
    fn allow(&mut self, rows: &[usize], errors: ArrayView2<'_, f64>, x: &Array2<f64>) {
        let (slack, squares) = (errors.dot(&x.abs()), errors.pow2().dot(&x.pow2()));
        for (index, &row) in rows.iter().enumerate() {
            self.slack.row_mut(row).scaled_add(1.0, &slack.row(index));
            self.squares.row_mut(row).scaled_add(1.0, &squares.row(index));
        }
    }

    fn check(mut self, name: &str, dtype: DType, results: ArrayView2<'_, f64>) -> Outcome {
        let mut results = results.to_owned();
        for row in (0..results.nrows()).filter(|&row| self.harmed[row]) {
            results.row_mut(row).assign(&self.values.row(row));
        }
        let results = results.into_dyn();
        expect_close(name, dtype, &results, &self.values, &self.slack)?;
        self.squares
            .zip_mut_with(&self.values, |sum, value| *sum += rounding_error(dtype, value.abs()).powi(2));
        expect_close_in_norm(name, &results, &self.values.into_dyn(), &self.squares.into_dyn())
    }
}

/// One head of the queries, with what the device saved for it.
struct Head<'a> {
    /// As [`Problem::inputs`].
    inputs: [ArrayView2<'a, f64>; 4],
    out: Array2<f64>,
    log_sum_exp: Array1<f64>,
    seen: Vec<Vec<usize>>,
}

impl<'a> Problem<'a> {
    pub fn new(case: &'a Fused) -> Self {
        let (Fused { kernel, scene, .. }, mut random) = (case, Random::new(case.seed));
        let ([rows, columns], [key_width, value_width]) = (case.tokens(), kernel.widths);
        let (lines, heads) = (case.lines(&mut random), case.heads());
        let mut inputs = [
            (heads, rows, key_width),
            (scene.key_heads, columns, key_width),
            (scene.key_heads, columns, value_width),
            (heads, rows, value_width),
        ]
        .map(|(heads, tokens, width)| random.array(kernel.dtype, (scene.batch, heads, tokens, width), 1.0));
        let scale = f64::from(scene.scale.unwrap_or((key_width as f32).sqrt().recip()));
        if scene.data == Data::Rising {
            let rise = |key| round(kernel.dtype, (key as f64 / columns as f64 - 1.0) * 8.0 / scale);
            inputs[0].slice_mut(s![.., .., .., 0]).fill(4.0);
            inputs[1].slice_mut(s![.., .., .., 0]).assign(&Array::from_shape_fn(columns, rise));
        }
        Self { case, lines, inputs, scale }
    }

    /// Whether this token holds NaN, among the tokens that `data` poisons. Some lie inside diagonal blocks.
    fn is_poisoned(&self, data: Data, token: usize) -> bool {
        let side = self.case.kernel.format.block().max(13);
        self.case.scene.data == data && [side + 3, 2 * side + side * 5 / 16, 3 * side - 2].contains(&token)
    }

    pub fn poisoned_inputs(&self) -> [Array4<f64>; 4] {
        let mut inputs = self.inputs.clone();
        for (data, [first, second]) in [(Data::NanKeys, [1, 2]), (Data::NanQueries, [0, 3])] {
            for token in (0..inputs[first].dim().2).filter(|&token| self.is_poisoned(data, token)) {
                for (input, column, value) in
                    [(first, 0, f64::NAN), (second, -1, f64::NAN), (second, 1, f64::INFINITY)]
                {
                    inputs[input].slice_mut(s![.., .., token, column]).fill(value);
                }
            }
        }
        inputs
    }

    /// The keys that each query of this head sees.
    fn seen(&self, head: usize) -> Vec<Vec<usize>> {
        let (block, [rows, _]) = (self.case.kernel.format.block(), self.case.tokens());
        let keys_of = |query: usize| {
            let line = &self.lines[(head % self.case.layouts() * rows + query) / block];
            let keys = line.iter().flat_map(|column| column * block..(column + 1) * block);
            keys.filter(|&key| !self.case.scene.causal || key <= query).collect()
        };
        (0..rows).map(keys_of).collect()
    }

    pub fn check(&self, [out, log_sum_exp]: [ArrayD<f64>; 2], gradients: [ArrayD<f64>; 3]) -> Outcome {
        let (scene, dtype) = (self.case.scene, self.case.kernel.dtype);
        let log_sum_exp = log_sum_exp.into_dimensionality::<Ix3>()?;
        let results = [out].into_iter().chain(gradients).map(ArrayD::into_dimensionality::<Ix4>);
        let results = results.collect::<Result<Vec<_>, _>>()?;
        for (batch, key_head) in ndarray::indices((scene.batch, scene.key_heads)) {
            let at = |head| s![batch, head, .., ..];
            let check = |index: usize, head, expected: Expected| {
                let outcome = expected.check(NAMES[index], dtype, results[index].slice(at(head)));
                outcome.map_err(|error| format!("in matrix {batch}, head {head}: {error}"))
            };
            let mut of_keys = [1, 2].map(|input| Expected::like(self.inputs[input].slice(at(key_head))));
            for head in key_head * scene.group..(key_head + 1) * scene.group {
                let heads = [head, key_head, key_head, head];
                let own = Head {
                    inputs: [0, 1, 2, 3].map(|input| self.inputs[input].slice(at(heads[input]))),
                    out: results[0].slice(at(head)).to_owned(),
                    log_sum_exp: log_sum_exp.slice(s![batch, head, ..]).to_owned(),
                    seen: self.seen(head),
                };
                let [out, grad_queries] = self.expect(own, &mut of_keys)?;
                check(0, head, out)?;
                check(1, head, grad_queries)?;
            }
            (2..).zip(of_keys).try_for_each(|(index, expected)| check(index, key_head, expected))?;
        }
        Ok(())
    }

    /// Checks the log-sum-exp, adds this head's share to the gradients of the keys and values, and returns the output
    /// and the queries' gradient.
    fn expect(&self, mut head: Head<'_>, of_keys: &mut [Expected; 2]) -> Outcome<[Expected; 2]> {
        let [queries, keys, values, gradient] = head.inputs;
        let mut of_queries = [gradient, queries].map(Expected::like);
        let (out, log_sum_exp) = sparse::attention([queries, keys, values], &head.seen, self.scale)?;
        for (query, seen) in head.seen.iter().enumerate() {
            let is_own = self.is_poisoned(Data::NanQueries, query);
            if seen.iter().any(|&key| is_own || self.is_poisoned(Data::NanKeys, key)) {
                expect(
                    head.out.row(query).iter().all(|value| value.is_nan()),
                    "a query that meets NaN gives NaN",
                )?;
                head.out.row_mut(query).assign(&out.row(query));
                head.log_sum_exp[query] = log_sum_exp[query];
                of_queries.iter_mut().for_each(|result| result.harmed[query] = true);
                of_keys.iter_mut().for_each(|result| seen.iter().for_each(|&key| result.harmed[key] = true));
            }
        }
        let slack = self.allow(&head, log_sum_exp.view(), &mut of_queries, of_keys);
        expect_close("log_sum_exp", DType::F32, &head.log_sum_exp.clone().into_dyn(), &log_sum_exp, &slack)?;

        let saved = (head.out.view(), head.log_sum_exp.view());
        let [grad_queries, grad_keys, grad_values] =
            sparse::attention_backward(gradient, [queries, keys, values], saved, &head.seen, self.scale)?;
        (of_queries[0].values, of_queries[1].values) = (out, grad_queries);
        of_keys[0].values += &grad_keys;
        of_keys[1].values += &grad_values;
        Ok(of_queries)
    }

    /// Adds up the bounds of a head's results, a line at a time. Returns those of the log-sum-exp.
    fn allow(
        &self,
        head: &Head<'_>,
        log_sum_exp: ArrayView1<'_, f64>,
        [out, grad_queries]: &mut [Expected; 2],
        [grad_keys, grad_values]: &mut [Expected; 2],
    ) -> Array1<f64> {
        let (kernel, scale, [tokens, _]) = (self.case.kernel, self.scale, self.case.tokens());
        let (block, mut slack) = (kernel.format.block(), Array1::zeros(tokens));
        let mut counts = vec![0; head.inputs[1].nrows()];
        head.seen.iter().flatten().for_each(|&key| counts[key] += self.case.scene.group);
        for first in (0..tokens).step_by(block) {
            // The last query of a line sees all that the others do.
            let (rows, columns) = (Vec::from_iter(first..first + block), &head.seen[first + block - 1]);
            let [queries, keys, values, gradient] = [(0, &rows), (1, columns), (2, columns), (3, &rows)]
                .map(|(input, tokens)| head.inputs[input].select(Axis(0), tokens));
            let (scores, grad_probabilities) = (queries.dot(&keys.t()) * scale, gradient.dot(&values.t()));
            let score_sizes = queries.abs().dot(&keys.abs().t()) * scale;
            let gradient_sizes = gradient.abs().dot(&values.abs().t());
            let [mut of_probabilities, mut of_grad_scores] = [(); 2].map(|()| Array2::zeros(scores.dim()));
            for (row, &query) in rows.iter().enumerate() {
                let length = head.seen[query].len();
                let largest =
                    score_sizes.slice(s![row, ..length]).fold(0.0, |largest, size| size.max(largest));
                // Of an exponent: the dot product, its scaling, the shift, and the sum of the row.
                let error = largest * sum_error(kernel.widths[0] + 4) + FUNCTION_ERROR + sum_error(length);
                slack[query] = error + 4.0 * F32_STEP * (length as f64).ln_1p();
                let products = &gradient.row(row) * &head.out.row(query);
                let (mean, mean_size) = (products.sum(), products.abs().sum());
                for (column, &key) in columns[..length].iter().enumerate() {
                    let at = [row, column];
                    let (probability, relative) =
                        ((scores[at] - log_sum_exp[query]).exp(), 2.0 * error + sum_error(counts[key]));
                    of_probabilities[at] = probability * relative + rounding_error(kernel.dtype, probability);
                    let grad_score = scale * probability * (grad_probabilities[at] - mean).abs();
                    let of_difference = (gradient_sizes[at] + mean_size) * sum_error(kernel.widths[1]);
                    of_grad_scores[at] = grad_score * relative
                        + scale * probability * of_difference
                        + rounding_error(kernel.dtype, grad_score);
                }
            }
            out.allow(&rows, of_probabilities.view(), &values);
            grad_queries.allow(&rows, of_grad_scores.view(), &keys);
            grad_keys.allow(columns, of_grad_scores.t(), &queries);
            grad_values.allow(columns, of_probabilities.t(), &gradient);
        }
        slack
    }
}
