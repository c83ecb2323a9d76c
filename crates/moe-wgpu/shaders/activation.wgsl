// The activations and their slopes. The host gives `curve`, `limit` and `alpha`, and defines GATED.

// The function of a gate, or of the one operand if there is no gate. The order of `Curve` in activation.rs.
const SILU = 1u;
const CLAMPED_SILU = 2u;
const GELU = 3u;
const GELU_TANH = 4u;
const RELU = 5u;
const RELU_SQUARED = 6u;

// Results, and their slopes along the two operands.
struct Activated {
    values: vec4<f32>,
    slopes: vec4<f32>,
    up_slopes: vec4<f32>,
}

fn gelu(x: vec4<f32>) -> Activated {
    // The normal tail past |x| is `exp(-x^2 / 2) * t * P(t)`, with the fit of the CPU back end.
    const FIT = array(0.035853103, -0.13796188, 0.14401126, -0.007802788, 0.107078984, 0.1091869, 0.12497663, 0.124657914);
    let t = 1.0 / (1.0 + 0.3125 * abs(x));
    let bell = exponentials(-0.5 * x * x);
    var fit = vec4<f32>();
    for (var power = 0; power < 8; power++) { fit = fma(fit, t, vec4<f32>(FIT[power])); }
    let share = select(1.0 - bell * t * fit, bell * t * fit, x < vec4(0.0));
    return Activated(x * share, share + x * bell * 0.39894228, vec4<f32>());
}

// (1 + tanh(u)) / 2 is sigmoid(2u). Past 20 that is 0 or 1, and the square might overflow.
fn gelu_tanh(x: vec4<f32>) -> Activated {
    const LINEAR = 1.5957691216;
    const CUBIC = 0.044715 * LINEAR;
    let near = clamp(x, vec4(-20.0), vec4(20.0));
    let share = sigmoids(near * (LINEAR + CUBIC * near * near));
    return Activated(x * share, share + near * share * (1.0 - share) * (LINEAR + 3.0 * CUBIC * near * near), vec4<f32>());
}

fn silu(x: vec4<f32>, alpha: f32) -> Activated {
    let share = sigmoids(alpha * x);
    return Activated(x * share, share + x * share * (alpha * (1.0 - share)), vec4<f32>());
}

fn exceeds_limit(values: vec4<f32>) -> vec4<bool> { return (values > vec4(given.limit)) & !are_nan(values); }

fn activate(x: vec4<f32>, up: vec4<f32>) -> Activated {
    let positive = select(x, vec4<f32>(), (x < vec4(0.0)) & !are_nan(x));
    var own = Activated(x, vec4(1.0), vec4<f32>());
    var factors = up;
    var is_clamped = vec4(false);
    switch given.curve {
        case SILU: { own = silu(x, 1.0); }
        case CLAMPED_SILU: {
            own = silu(select(x, vec4(given.limit), exceeds_limit(x)), given.alpha);
            own.slopes = select(own.slopes, vec4<f32>(), exceeds_limit(x));
            is_clamped = exceeds_limit(abs(up));
            factors = select(up, sign(up) * given.limit, is_clamped) + 1.0;
        }
        case GELU: { own = gelu(x); }
        case GELU_TANH: { own = gelu_tanh(x); }
        case RELU: { own = Activated(positive, vec4<f32>(x > vec4(0.0)), vec4<f32>()); }
        case RELU_SQUARED: { own = Activated(positive * positive, 2.0 * positive, vec4<f32>()); }
        default: {}
    }
    if !GATED { return own; }
    return Activated(own.values * factors, own.slopes * factors, select(own.values, vec4<f32>(), is_clamped));
}
