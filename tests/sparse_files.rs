//! Sparse tensors in files, and from `ndarray`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use moekit::sparse::{Format, Pattern, SparseTensor, to_dense};
use moekit::{Cpu, ErrorKind, Tensor, bf16};
use safetensors::SafeTensors;

fn csr() -> SparseTensor<Cpu> {
    let values = Tensor::from_slice(&Cpu::new(), &[1f32, 2.0, 3.0, -1.0, 0.0, -3.0], &[2, 3]).unwrap();
    SparseTensor::from_coordinates(&Cpu::new(), [3, 4], &[[0, 1], [2, 0], [2, 3]], &values).unwrap()
}

fn blocks() -> SparseTensor<Cpu> {
    let pattern = Pattern::new(&Cpu::new(), Format::Blocks(16), &[2, 16, 32], &[0, 1, 2], &[1, 0]).unwrap();
    let values: Vec<bf16> = (0..512).map(|index| bf16::from_f32((index % 251) as f32)).collect();
    SparseTensor::new(&pattern, Tensor::from_slice(&Cpu::new(), &values, &[1, 2, 16, 16]).unwrap()).unwrap()
}

fn fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/sparse").join(name)
}

#[test]
fn files_of_version_1_open() {
    for (name, expected) in [("csr-v1.safetensors", csr()), ("blocks-v1.safetensors", blocks())] {
        assert!(SparseTensor::load(&Cpu::new(), fixture(name)).unwrap().equals(&expected).unwrap(), "{name}");
    }
}

fn refusal(path: &Path) -> String {
    let error = SparseTensor::load(&Cpu::new(), path).unwrap_err();
    assert!(error.kind() == ErrorKind::File && error.to_string().contains(path.to_str().unwrap()), "{error}");
    error.to_string()
}

#[test]
fn a_malformed_file_is_refused() {
    let (folder, good) = (tempfile::tempdir().unwrap(), fs::read(fixture("csr-v1.safetensors")).unwrap());
    let path = folder.path().join("tensor");
    refusal(&path);
    assert!(refusal(folder.path()).contains("not a regular file"));
    for length in 0..good.len() {
        fs::write(&path, &good[..length]).unwrap();
        assert!(refusal(&path).contains("not a whole safetensors file"));
    }

    let cases = [
        ("moekit_sparse_version", "2", "format version 2"),
        ("shape", "3,3", "`columns` has 3 in row 2"),
        ("shape", "4,4", "`offsets` has shape [4]"),
        ("shape", "3,-4", "`-4`, which is not a size"),
        ("shape", "3,99999999999", "above the limit"),
        ("block", "16", "`shape` has shape [3, 4]"),
    ];
    let tensors = SafeTensors::deserialize(&good).unwrap().tensors();
    let metadata: HashMap<_, _> = SafeTensors::read_metadata(&good).unwrap().1.metadata().clone().unwrap();
    let rewrite = |tensors: &[_], metadata| {
        fs::write(&path, safetensors::serialize(tensors.iter().cloned(), metadata).unwrap()).unwrap();
        refusal(&path)
    };
    for (key, value, words) in cases {
        let message = rewrite(
            &tensors,
            Some(metadata.clone().into_iter().chain([(key.into(), value.into())]).collect()),
        );
        assert!(message.contains(words), "{message}");
    }
    assert!(rewrite(&tensors, None).contains("has no `moekit_sparse_version`"));
    assert!(rewrite(&tensors[1..], Some(metadata)).contains("is missing"));
}

#[test]
fn saving_replaces_a_file_whole_and_leaves_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensor");
    blocks().save(&path).unwrap();
    // A reader of the old file is not disturbed, because it is never written to.
    let (old, old_length) = (fs::File::open(&path).unwrap(), path.metadata().unwrap().len());
    csr().save(&path).unwrap();
    assert_eq!(old.metadata().unwrap().len(), old_length);
    assert!(SparseTensor::load(&Cpu::new(), &path).unwrap().equals(&csr()).unwrap());

    for bad in
        [folder.path().into(), folder.path().join("missing/tensor"), folder.path().join("new/"), "".into()]
    {
        assert_eq!(csr().save(&bad).unwrap_err().kind(), ErrorKind::File, "{bad:?}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn arrays_go_in_and_out() {
    use moekit::cpu::array;
    let dense = ndarray::arr3(&[[[0f32, 2.0], [3.0, 0.0]]]);
    let sparse = SparseTensor::from_dense(&Cpu::new(), array::view(&dense).unwrap(), Format::Csr).unwrap();
    assert_eq!(array::as_array::<f32>(sparse.values()).unwrap(), ndarray::arr2(&[[2.0, 3.0]]).into_dyn());
    assert_eq!(array::as_array::<f32>(&to_dense(&Cpu::new(), &sparse).unwrap()).unwrap(), dense.into_dyn());
}
