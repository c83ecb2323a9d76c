//! What only the CUDA back end can get wrong.

use moekit::{Cuda, DType, ErrorKind, Tensor};

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_outlives_its_device() {
    for _ in 0..20 {
        let device = Cuda::new(0).unwrap();
        let x = Tensor::from_slice(&device, &[1.5f32, -2.0], &[2]).unwrap();
        let y = moekit::convert(&device, &x, DType::F32).unwrap();
        drop((device, x));
        assert_eq!(y.to_vec::<f32>().unwrap(), [1.5, -2.0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_another_stream_is_refused() {
    let (first, second) = (Cuda::new(0).unwrap(), Cuda::new(0).unwrap());
    let x = Tensor::zeros(&first, DType::F32, &[2]).unwrap();
    let error = moekit::convert(&second, &x, DType::F16).unwrap_err();
    assert!(error.to_string().contains("`x` belongs to another `Cuda`"), "{error}");
    assert!(moekit::convert(&first.clone(), &x, DType::F16).is_ok());
}

#[test]
fn a_missing_gpu_is_an_error() {
    let error = Cuda::new(usize::MAX).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
}
