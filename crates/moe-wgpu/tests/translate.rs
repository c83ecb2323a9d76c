//! Translates to MSL and HLSL the shaders that the other tests left in `MOEKIT_WGSL_DIR`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn translate(text: &str) -> Result<(), Box<dyn Error>> {
    let validate = |module, capabilities: Capabilities| {
        Validator::new(ValidationFlags::all(), capabilities).validate(module)
    };
    let has_matrices = text.contains("enable wgpu_cooperative_matrix");
    // Metal's cooperative matrices are 8 by 8, and DX12 has none.
    let text = text.replace(
        include_str!("../shaders/common/cooperative/matrices_16.wgsl"),
        include_str!("../shaders/common/cooperative/matrices_8.wgsl"),
    );
    let module = naga::front::wgsl::parse_str(&text)?;

    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, written) = msl::write_string(
        &module,
        &validate(&module, msl::supported_capabilities())?,
        &options,
        &Default::default(),
    )?;
    written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    if !has_matrices {
        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
        let info = validate(&module, hlsl::supported_capabilities())?;
        let written =
            hlsl::Writer::new(String::new(), &options, &Default::default()).write(&module, &info, None)?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the shaders of a run of the tests, in MOEKIT_WGSL_DIR"]
fn every_shader_translates() {
    let folder = std::env::var_os("MOEKIT_WGSL_DIR").expect("MOEKIT_WGSL_DIR is not set");
    let shaders: Vec<_> = files_in(Path::new(&folder))
        .into_iter()
        .map(|path| (fs::read_to_string(&path).unwrap(), path))
        .collect();
    let failures: Vec<_> = shaders
        .par_iter()
        .filter_map(|(text, path)| {
            translate(text).err().map(|error| format!("{}: {error:?}", path.display()))
        })
        .collect();
    assert!(failures.is_empty(), "{failures:#?}");

    // An adapter uses one size of matrices.
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders");
    for path in files_in(&root) {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
        let title = format!(
            "// ==== {}",
            if name.starts_with("common/cooperative/matrices_") {
                "common/cooperative/matrices_"
            } else {
                &name
            }
        );
        assert!(shaders.iter().any(|(text, _)| text.contains(&title)), "no test ran {name}");
    }
}
