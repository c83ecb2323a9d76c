//! The block against the same layer written with candle's own ops, and against transformers' results.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::ops::{sigmoid, softmax};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use moe_candle::{Activation, ActivationFormat, Checkpoint, Gate, LoadOptions, MoeBlock};

const EXPERTS: usize = 4;
const HIDDEN: usize = 64;
const WIDTH: usize = 32;
const SHAPES: [&[usize]; 3] = [&[EXPERTS, HIDDEN], &[EXPERTS, 2 * WIDTH, HIDDEN], &[EXPERTS, HIDDEN, WIDTH]];

/// candle's CPU cannot seed its generator.
fn random(shape: &[usize], seed: u32, device: &Device) -> Result<Tensor> {
    let values = (0..shape.iter().product::<usize>() as u32).map(|index| {
        let bits = (index ^ seed << 20).wrapping_mul(0x9e37_79b1);
        ((bits ^ bits >> 15).wrapping_mul(0x85eb_ca6b) as i32) as f32 / 2f32.powi(33)
    });
    Tensor::from_iter(values, device)?.reshape(shape)
}

fn weights(device: &Device) -> Result<[Tensor; 3]> {
    Ok([random(SHAPES[0], 1, device)?, random(SHAPES[1], 2, device)?, random(SHAPES[2], 3, device)?])
}

fn block_of([router, gate_up, down]: &[Tensor; 3]) -> Result<MoeBlock> {
    MoeBlock::new(router, Gate::softmax(2), gate_up.clone(), down.clone(), Activation::SwiGlu)
}

/// Every expert on every token: `[E, T, H]`.
fn all_experts(x: &Tensor, gate_up: &Tensor, down: &Tensor) -> Result<Tensor> {
    let halves = x.broadcast_matmul(&gate_up.t()?)?.chunk(2, D::Minus1)?;
    (halves[0].silu()? * &halves[1])?.matmul(&down.t()?)
}

/// The output and the logits.
fn plain(x: &Tensor, [router, gate_up, down]: &[Tensor; 3]) -> Result<(Tensor, Tensor)> {
    let logits = x.matmul(&router.t()?)?;
    let second = logits.detach().sort_last_dim(false)?.0.narrow(1, 1, 1)?;
    let shares = (softmax(&logits, 1)? * logits.detach().broadcast_ge(&second)?.to_dtype(DType::F32)?)?;
    Ok((all_experts(x, gate_up, down)?.broadcast_mul(&shares.t()?.unsqueeze(2)?)?.sum(0)?, logits))
}

fn error(result: &Tensor, expected: &Tensor) -> Result<f32> {
    assert_eq!(result.dims(), expected.dims());
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    Ok(norm(&(result.to_dtype(DType::F32)? - expected)?)? / norm(expected)?)
}

#[track_caller]
fn expect_refusal<T>(outcome: Result<T>, words: &str) {
    let message = outcome.map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message}");
}

fn gradients_reach_whatever_is_tracked(device: &Device) -> Result<()> {
    let [router, gate_up, down] = weights(device)?;
    let shared = [&[1, 2 * WIDTH, HIDDEN][..], &[1, HIDDEN, WIDTH], &[1, HIDDEN]]
        .map(|shape| random(shape, 4, device).unwrap());
    let values = [vec![random(&[6, HIDDEN], 5, device)?, router, gate_up, down], shared.into()].concat();
    // Each bit tracks one of the values. The factors are those of the losses on the output and on the logits.
    for (tracked, factors) in
        [(0x7f, [1.0, 0.5]), (1, [1.0, 0.0]), (0b1001000, [1.0, 0.0]), (0b11, [0.0, 1.0])]
    {
        let track = |(index, value): (usize, &Tensor)| match tracked >> index & 1 {
            0 => Ok(value.clone()),
            _ => Var::from_tensor(value).map(Var::into_inner),
        };
        let all = values.iter().enumerate().map(track).collect::<Result<Vec<_>>>()?;
        let (x, routed) = (&all[0], [all[1].clone(), all[2].clone(), all[3].clone()]);
        let block = block_of(&routed)?.with_shared_expert(all[4].clone(), all[5].clone(), Some(&all[6]))?;
        let (y, logits) = plain(x, &routed)?;
        let y = (y + all_experts(x, &all[4], &all[5])?
            .squeeze(0)?
            .broadcast_mul(&sigmoid(&x.matmul(&all[6].t()?)?)?)?)?;
        let own = block.forward_with_logits(x)?;
        assert!(error(&own.0, &y)? < 1e-5 && error(&own.1, &logits)? < 1e-5);
        let [results, expected] = [own, (y, logits)].map(|(y, logits)| {
            let terms = [y, logits].into_iter().zip(factors).filter(|&(_, factor)| factor != 0.0);
            terms
                .map(|(term, factor)| term.sin()?.sum_all()? * factor)
                .reduce(|sum, term| sum? + term?)
                .unwrap()?
                .backward()
        });
        let (results, expected) = (results?, expected?);
        for (index, tensor) in all.iter().enumerate() {
            assert_eq!(results.get(tensor).is_some(), tensor.is_variable(), "{tracked:#b}: {index}");
            if tensor.is_variable() {
                let error = error(results.get(tensor).unwrap(), expected.get(tensor).unwrap())?;
                assert!(error < 1e-4, "{tracked:#b}: {index} is off by {error}");
            }
        }
    }
    Ok(())
}

fn any_layout_and_dtype(device: &Device) -> Result<()> {
    let weights = weights(device)?;
    let (block, wide) = (block_of(&weights)?, random(&[2, 4, HIDDEN], 6, device)?);
    let transposed = random(&[HIDDEN, 5], 7, device)?.t()?;
    for x in [wide.narrow(1, 1, 3)?, wide.narrow(0, 1, 1)?, wide.get(1)?, wide.get(1)?.get(2)?, transposed] {
        let expected = plain(&x.force_contiguous()?.reshape(((), HIDDEN))?, &weights)?.0.reshape(x.dims())?;
        assert!(error(&block.forward(&x)?, &expected)? < 1e-5, "{:?}", x.layout());
    }
    // Weights that start inside their storage, and a gradient that does, since `cat` hands back slices of its own.
    let slice = |tensor: &Tensor| Tensor::stack(&[&tensor.zeros_like()?, tensor], 0)?.get(1);
    let sliced = block_of(&weights.clone().map(|tensor| slice(&tensor).unwrap()))?;
    let x = Var::from_tensor(&wide.get(0)?)?;
    let [result, expected] = [sliced.forward(&x)?, plain(&x, &weights)?.0]
        .map(|y| Tensor::cat(&[&wide.get(1)?, &y], 0)?.sin()?.sum_all()?.backward());
    assert!(error(result?.get(&x).unwrap(), expected?.get(&x).unwrap())? < 1e-4);
    assert_eq!(block.forward(&wide.narrow(1, 0, 0)?)?.dims(), [2, 0, HIDDEN]);
    for dtype in [DType::BF16, DType::F16] {
        let narrow = weights.clone().map(|tensor| tensor.to_dtype(dtype).unwrap());
        let (x, widened) = (
            wide.to_dtype(dtype)?.get(1)?,
            narrow.clone().map(|tensor| tensor.to_dtype(DType::F32).unwrap()),
        );
        let y = block_of(&narrow)?.forward(&x)?;
        assert!(y.dtype() == dtype && error(&y, &plain(&x.to_dtype(DType::F32)?, &widened)?.0)? < 1e-2);
    }
    Ok(())
}

fn the_block_sees_each_step_of_an_optimiser(device: &Device) -> Result<()> {
    let mut variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, device);
    let block =
        MoeBlock::from_var_builder([EXPERTS, HIDDEN, WIDTH], Gate::softmax(2), Activation::SwiGlu, builder)?;
    let names = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"];
    variables.set(names.into_iter().zip(weights(device)?))?;
    let (x, target) = ((random(&[8, HIDDEN], 8, device)? * 8.0)?, random(&[8, HIDDEN], 9, device)?);
    let (mut optimiser, mut losses) = (SGD::new(variables.all_vars(), 1.0)?, Vec::new());
    for _ in 0..30 {
        let loss = candle_nn::loss::mse(&block.forward(&x)?, &target)?;
        optimiser.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    assert!(losses[29] < 0.3 * losses[0], "{losses:?}");
    let trained = names.map(|name| variables.data().lock().unwrap()[name].as_tensor().clone());
    assert!(error(&block.forward(&x)?, &plain(&x, &trained)?.0)? < 1e-5);
    Ok(())
}

fn quantised_tensors(device: &Device) -> Result<()> {
    let [router, gate_up, down] = weights(device)?;
    let quantize = |tensor: &Tensor, kind| QTensor::quantize(&tensor.contiguous()?, kind).map(Arc::new);
    let halves = gate_up.chunk(2, 1)?;
    let halves = [quantize(&halves[0], GgmlDType::Q4_0)?, quantize(&halves[1], GgmlDType::Q5_1)?];
    let (down, x) =
        (quantize(&down, GgmlDType::Q8_0)?, Var::from_tensor(&random(&[5, HIDDEN], 10, device)?)?);
    let gate_up = Tensor::cat(&[halves[0].dequantize(device)?, halves[1].dequantize(device)?], 1)?;
    let expected = plain(&x, &[router.clone(), gate_up, down.dequantize(device)?])?.0;
    let block = MoeBlock::new(&router, Gate::softmax(2), halves, down, Activation::SwiGlu)?;
    let y = block.forward(&x)?;
    let [gradients, wanted] = [&y, &expected].map(|y| y.sum_all().unwrap().backward().unwrap());
    assert!(
        error(&y, &expected)? < 1e-5 && error(gradients.get(&x).unwrap(), wanted.get(&x).unwrap())? < 1e-4
    );
    let rounded = block.with_activation_format(ActivationFormat::Int8)?.forward(&x)?;
    assert!((1e-3..2e-2).contains(&error(&rounded, &expected)?));
    Ok(())
}

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints").join(name)
}

fn checkpoints_match_transformers(device: &Device) -> Result<()> {
    for name in ["qwen2_moe", "deepseek_v3", "gpt_oss"] {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let (layer, options) =
            (checkpoint.summary().moe_layers[0], LoadOptions::new().dtype(Some(moe_core::DType::F32)));
        let block = MoeBlock::from_checkpoint(&checkpoint, layer, &options, device)?;
        let io = candle_core::safetensors::load(fixture(name).join("io.safetensors"), device)?;
        let x = Var::from_tensor(&io["x"])?;
        let y = block.forward(&x)?;
        let gradients = (&y * &io["dy"])?.sum_all()?.backward()?;
        assert!(
            error(&y, &io["y"])? < 1e-5 && error(gradients.get(&x).unwrap(), &io["dx"])? < 1e-5,
            "{name}"
        );
    }
    Ok(())
}

fn experts_stored_one_by_one_are_stacked(device: &Device) -> Result<()> {
    let weights = weights(device)?;
    let mut tensors = HashMap::from([("gate.weight".to_string(), weights[0].clone())]);
    for expert in 0..EXPERTS {
        let matrices = weights[1].get(expert)?.chunk(2, 0)?.into_iter().chain([weights[2].get(expert)?]);
        tensors.extend(
            ["gate", "up", "down"]
                .map(|name| format!("experts.{expert}.{name}_proj.weight"))
                .into_iter()
                .zip(matrices),
        );
    }
    let builder = VarBuilder::from_tensors(tensors, DType::F32, device);
    let block =
        MoeBlock::from_var_builder([EXPERTS, HIDDEN, WIDTH], Gate::softmax(2), Activation::SwiGlu, builder)?;
    let x = random(&[3, HIDDEN], 11, device)?;
    assert!(error(&block.forward(&x)?, &plain(&x, &weights)?.0)? < 1e-5);
    Ok(())
}

/// On CUDA each thread has a stream of its own, and the inputs are still being computed when the block is called.
fn two_threads_share_a_block(device: &Device) -> Result<()> {
    let weights = weights(device)?;
    let block = block_of(&weights)?;
    device.synchronize()?;
    let work = |thread: u32| -> Result<()> {
        for round in 0..20 {
            let x = Var::from_tensor(&random(&[7, HIDDEN], 20 + 40 * thread + round, device)?)?;
            let input = (x.tanh()? * 3.0)?;
            let [y, expected] = [block.forward(&input)?, plain(&input, &weights)?.0];
            let (gradients, wanted) = (y.sum_all()?.backward()?, expected.sum_all()?.backward()?);
            assert!(
                error(&y, &expected)? < 1e-5
                    && error(gradients.get(&x).unwrap(), wanted.get(&x).unwrap())? < 1e-4
            );
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(1));
        work(0).and(other.join().unwrap())
    })
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let [router, gate_up, down] = weights(device)?;
    expect_refusal(
        block_of(&[router.to_dtype(DType::F64)?, gate_up.clone(), down.clone()]),
        "`router` is f64",
    );
    expect_refusal(block_of(&[router.clone(), gate_up.clone(), down.t()?]), "`gate_up` has shape");
    let flat = Arc::new(QTensor::quantize(&router, GgmlDType::Q8_0)?);
    expect_refusal(
        MoeBlock::new(&router, Gate::softmax(1), flat, down.clone(), Activation::Relu),
        "`gate_up` has shape [4, 64]",
    );
    let block = block_of(&[router.clone(), gate_up, down])?;
    expect_refusal(block.forward(&router.t()?), "`x` has shape [64, 4]");
    expect_refusal(block.forward(&router.sum_all()?), "`x` has shape []");
    expect_refusal(block.forward(&router.to_dtype(DType::U32)?), "`x` is u32");
    expect_refusal(block.clone().with_router_bias(&router), "`router_bias` has shape");
    expect_refusal(block.with_activation_format(ActivationFormat::Int8), "`gate_up` is f32");
    let checkpoint = Checkpoint::open(fixture("qwen3_moe")).unwrap();
    let loaded = MoeBlock::from_checkpoint(&checkpoint, 0, &LoadOptions::new(), device)?;
    expect_refusal(loaded.with_router_bias(&router), "a block from a checkpoint");
    Ok(())
}

macro_rules! on_each_device {
    ($($test:ident),*) => {
        mod cpu {$(
            #[test]
            fn $test() -> super::Result<()> {
                super::$test(&super::Device::Cpu)
            }
        )*}

        #[cfg(feature = "cuda")]
        mod cuda {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $test() -> super::Result<()> {
                super::$test(&super::Device::new_cuda(0)?)?;
                super::$test(&super::Device::new_cuda_with_stream(0)?)
            }
        )*}
    };
}

on_each_device!(
    gradients_reach_whatever_is_tracked,
    any_layout_and_dtype,
    the_block_sees_each_step_of_an_optimiser,
    quantised_tensors,
    checkpoints_match_transformers,
    experts_stored_one_by_one_are_stacked,
    two_threads_share_a_block,
    bad_arguments_are_named
);
