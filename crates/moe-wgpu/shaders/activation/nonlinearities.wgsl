// The activations and their derivatives, for the passes of their own and for the matmuls' epilogue.
//
// The host defines GATED, and gives `nonlinearity`, `limit` and `alpha` in `arguments`. A result or a derivative is
// NaN or infinite wherever the reference's is, so that a loss scaler sees an overflow.

// Results, and their derivatives by the gate (or the only operand) and by the up value.
struct Activated {
    values: vec4<f32>,
    derivatives: vec4<f32>,
    up_derivatives: vec4<f32>,
    // Where a ReLU or a clamp stops the gradient of each. That is then zero, even if the incoming one is not finite.
    stops: vec4<bool>,
    up_stops: vec4<bool>,
}

fn ungated(values: vec4<f32>, derivatives: vec4<f32>) -> Activated {
    return Activated(values, derivatives, vec4<f32>(), vec4(false), vec4(false));
}

fn gelu(x: vec4<f32>) -> Activated {
    // The normal tail past |x| is `exp(-x^2 / 2) * t * P(t)`, with the fit of the CPU back end.
    const FIT = array(0.035853103, -0.13796188, 0.14401126, -0.007802788, 0.107078984, 0.1091869, 0.12497663, 0.124657914);
    let t = 1.0 / (1.0 + 0.3125 * abs(x));
    let gaussian = exponentials(-0.5 * x * x);
    var fit = vec4<f32>();
    for (var power = 0; power < 8; power++) { fit = fma(fit, t, vec4<f32>(FIT[power])); }
    let cdf = select(1.0 - gaussian * t * fit, gaussian * t * fit, x < vec4(0.0));
    return ungated(x * cdf, cdf + x * gaussian * 0.39894228);
}

// (1 + tanh(u)) / 2 is sigmoid(2u). Past 20 that is 0 or 1, and the square might overflow.
fn gelu_tanh(x: vec4<f32>) -> Activated {
    const LINEAR = 1.5957691216;
    const CUBIC = 0.044715 * LINEAR;
    let clamped = clamp(x, vec4(-20.0), vec4(20.0));
    let cdf = sigmoids(clamped * (LINEAR + CUBIC * clamped * clamped));
    let derivatives = cdf + clamped * cdf * (1.0 - cdf) * (LINEAR + 3.0 * CUBIC * clamped * clamped);
    // The clamp makes infinities and NaN finite.
    return ungated(x * cdf, select(nans(), derivatives, are_finite(x)));
}

fn silu(x: vec4<f32>, alpha: f32) -> Activated {
    let sigmoid = sigmoids(alpha * x);
    return ungated(x * sigmoid, sigmoid + x * sigmoid * (alpha * (1.0 - sigmoid)));
}

// False for NaN, so a clamp that is built on this lets NaN through.
fn exceeds(values: vec4<f32>, limit: vec4<f32>) -> vec4<bool> { return (values > limit) & !are_nan(values); }

// NaN passes, and so does its gradient.
fn relu(x: vec4<f32>) -> Activated {
    let zeros = vec4<f32>();
    let stops = (x <= zeros) & !are_nan(x);
    return Activated(select(x, zeros, stops), vec4(1.0), zeros, stops, vec4(false));
}

fn relu_squared(x: vec4<f32>) -> Activated {
    var result = relu(x);
    result.derivatives = 2.0 * result.values;
    result.values *= result.values;
    return result;
}

fn times_up(gate: Activated, up: vec4<f32>) -> Activated {
    if !GATED { return gate; }
    return Activated(gate.values * up, gate.derivatives * up, gate.values, gate.stops, vec4(false));
}

// NaN passes a clamp, but its gradient does not.
fn clamped_silu(x: vec4<f32>, alpha: f32) -> Activated {
    let limit = vec4(arguments.limit);
    let is_clamped = exceeds(x, limit);
    var result = silu(select(x, limit, is_clamped), alpha);
    result.stops = is_clamped | are_nan(x);
    return result;
}

fn silu_then_clamp(x: vec4<f32>) -> Activated {
    let limit = vec4(arguments.limit);
    var result = silu(x, 1.0);
    result.stops = exceeds(result.values, limit);
    result.values = select(result.values, limit, result.stops);
    return result;
}

// `offset` is added to the up value after its clamp.
fn times_clamped_up(gate: Activated, up: vec4<f32>, offset: f32) -> Activated {
    let limit = vec4(arguments.limit);
    let is_clamped = exceeds(abs(up), limit);
    var result = times_up(gate, select(up, sign(up) * limit, is_clamped) + offset);
    result.up_stops = is_clamped | are_nan(up);
    return result;
}

// `cap * tanh(x / cap)`. Near zero the sigmoid's form cancels, so there the Taylor series takes over.
fn soft_cap(x: vec4<f32>, cap: f32) -> Activated {
    let ratio = x / cap;
    let square = ratio * ratio;
    let near = ratio * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * (17.0 / 315.0 - square * (62.0 / 2835.0)))));
    let squashed = select(2.0 * sigmoids(2.0 * ratio) - 1.0, near, abs(ratio) < vec4(0.25));
    return ungated(cap * squashed, 1.0 - squashed * squashed);
}

fn soft_capped_swiglu(x: vec4<f32>, up: vec4<f32>) -> Activated {
    let gate = soft_cap(x, arguments.alpha);
    let capped_up = soft_cap(up, arguments.limit);
    let sigmoid = sigmoids(x);
    let values = gate.values * sigmoid;
    var result = times_up(ungated(values, gate.derivatives * sigmoid + values * (1.0 - sigmoid)), capped_up.values);
    result.up_derivatives *= capped_up.derivatives;
    return result;
}

fn activate(x: vec4<f32>, up: vec4<f32>) -> Activated {
    var result: Activated;
    switch arguments.nonlinearity {
        case Nonlinearity_Silu: { result = times_up(silu(x, 1.0), up); }
        case Nonlinearity_ClampedSilu: { result = times_clamped_up(clamped_silu(x, arguments.alpha), up, 1.0); }
        case Nonlinearity_Gelu: { result = times_up(gelu(x), up); }
        case Nonlinearity_GeluTanh: { result = times_up(gelu_tanh(x), up); }
        case Nonlinearity_Relu: { result = times_up(relu(x), up); }
        case Nonlinearity_ReluSquared: { result = times_up(relu_squared(x), up); }
        case Nonlinearity_PreClampedSilu: { result = times_clamped_up(clamped_silu(x, 1.0), up, 0.0); }
        case Nonlinearity_PostClampedSilu: { result = times_clamped_up(silu_then_clamp(x), up, 0.0); }
        case Nonlinearity_SoftCappedSilu: { result = soft_capped_swiglu(x, up); }
        // WGSL demands a default. A test checks that every nonlinearity has a case.
        default: { result = ungated(nans(), nans()); }
    }
    return result;
}
