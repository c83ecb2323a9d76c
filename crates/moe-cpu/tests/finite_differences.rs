//! The reference's gradients are those of its own forward functions, in f64.

use moe_core::{Activation, Gate, GroupScore, RoutingSpec};
use moe_cpu::reference;
use ndarray::{Array, Array2, Dimension, ShapeBuilder, arr1, arr2};

/// Irregular values within `spread`, which land on no kink or tie.
fn values<D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: f64, spread: f64) -> Array<f64, D> {
    let mut index = seed;
    Array::from_shape_simple_fn(shape, || {
        index += 1.0;
        spread * (index * index).sin()
    })
}

#[track_caller]
fn assert_gradient<D: Dimension>(
    gradient: &Array<f64, D>,
    at: &Array<f64, D>,
    loss: impl Fn(&Array<f64, D>) -> f64,
) {
    const STEP: f64 = 1e-6;
    assert_eq!(gradient.shape(), at.shape());
    assert!(gradient.iter().any(|derivative| derivative.abs() > 1e-3), "a gradient of zeros shows nothing");
    for (index, &derivative) in gradient.iter().enumerate() {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = at.clone();
            *moved.iter_mut().nth(index).unwrap() += step;
            loss(&moved)
        });
        let measured = (above - below) / (2.0 * STEP);
        assert!(
            (derivative - measured).abs() < 1e-7 * (1.0 + derivative.abs()),
            "element {index}: {derivative}, measured {measured}"
        );
    }
}

#[test]
fn experts_with_each_activation() {
    use Activation::*;
    // One id is invalid, one repeats, one expert has no pairs, and one has too many.
    let plan =
        reference::plan(arr2(&[[0, 1], [1, 1], [-1, 3], [1, 0]]).view(), RoutingSpec::new(4).capacity(3))
            .unwrap();
    let limited = [
        ClampedSwiGlu { limit: 0.9, alpha: 1.702 },
        PreClampedSwiGlu { limit: 0.9 },
        PostClampedSwiGlu { limit: 0.9 },
        SoftCappedSwiGlu { gate_cap: 0.9, up_cap: 1.5 },
    ];
    for activation in [SwiGlu, GeGlu, GeGluTanh, Gelu, GeluTanh, Relu, ReluSquared].into_iter().chain(limited)
    {
        let projected = 2 * activation.operands();
        let (x, weights, gradient) =
            (values((4, 3), 0.0, 1.5), values((4, 2), 100.0, 1.0), values((4, 3), 200.0, 1.0));
        let (up, down) = (values((4, projected, 3), 300.0, 1.0), values((4, 3, 2), 400.0, 1.0));
        let (up_bias, down_bias) = (values((4, projected), 500.0, 1.0), values((4, 3), 600.0, 1.0));
        let experts = reference::Experts::new(up.view(), down.view(), activation)
            .with_biases(up_bias.view(), down_bias.view());
        let kept = experts.pre_activation(x.view(), &plan).unwrap();
        let of = experts.backward(gradient.view(), kept.view(), x.view(), weights.view(), &plan).unwrap();

        let loss = |[x, weights, up_bias, down_bias]: [&Array2<f64>; 4],
                    [up, down]: [&ndarray::Array3<f64>; 2]| {
            let experts = reference::Experts::new(up.view(), down.view(), activation)
                .with_biases(up_bias.view(), down_bias.view());
            (experts.forward(x.view(), weights.view(), &plan).unwrap() * &gradient).sum()
        };
        let matrices = [&x, &weights, &up_bias, &down_bias];
        for (index, gradient) in [&of.x, &of.weights, &of.gate_up_bias, &of.down_bias].into_iter().enumerate()
        {
            assert_gradient(gradient, matrices[index], |moved| {
                loss(
                    std::array::from_fn(|other| if other == index { moved } else { matrices[other] }),
                    [&up, &down],
                )
            });
        }
        assert_gradient(&of.gate_up, &up, |up| loss(matrices, [up, &down]));
        assert_gradient(&of.down, &down, |down| loss(matrices, [&up, down]));
    }
}

#[test]
fn each_router() {
    let (logits, gradient, bias) =
        (values((5, 8), 0.0, 3.0), values((5, 3), 100.0, 1.0), values(8, 200.0, 0.3));
    for plain in [Gate::softmax(3), Gate::sigmoid(3), Gate::sqrt_softplus(3)] {
        for gate in
            [plain, plain.renormalize(), plain.groups(4, 2, GroupScore::BestTwo).renormalize().scale(2.5)]
        {
            let choose =
                |logits: &Array2<f64>| reference::top_k(logits.view(), gate, Some(bias.view())).unwrap();
            let grad_logits =
                reference::top_k_backward(gradient.view(), logits.view(), choose(&logits).0.view(), gate);
            assert_gradient(&grad_logits.unwrap(), &logits, |logits| (choose(logits).1 * &gradient).sum());
        }
    }
}

#[test]
fn the_norm() {
    let (x, weight, gradient) = (values((3, 5), 0.0, 2.0), values(5, 100.0, 1.0), values((3, 5), 200.0, 1.0));
    let [grad_x, terms] =
        reference::rms_norm_backward(gradient.view(), x.view(), weight.view(), 0.25).unwrap();
    assert_gradient(&grad_x, &x, |x| {
        (reference::rms_norm(x.view(), weight.view(), 0.25).unwrap() * &gradient).sum()
    });
    assert_gradient(&terms.sum_axis(ndarray::Axis(0)), &weight, |weight| {
        (reference::rms_norm(x.view(), weight.view(), 0.25).unwrap() * &gradient).sum()
    });
}

#[test]
fn both_losses() {
    let (logits, mask) = (values((5, 4), 0.0, 3.0), arr1(&[true, true, false, true, true]));
    for gate in [Gate::softmax(2), Gate::sigmoid(2), Gate::sqrt_softplus(2)] {
        let ids = arr2(&[[0, 1], [0, 2], [3, 2], [0, -1], [1, 0]]);
        let losses = |logits: &Array2<f64>| {
            reference::router_losses(logits.view(), ids.view(), mask.view(), gate).unwrap()
        };
        assert_gradient(&losses(&logits).balance_gradient, &logits, |logits| losses(logits).balance_loss);
        assert_gradient(&losses(&logits).z_gradient, &logits, |logits| losses(logits).z_loss);
    }
}
