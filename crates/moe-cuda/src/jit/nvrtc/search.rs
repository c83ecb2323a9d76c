//! Where NVRTC may be installed.

use std::env;
use std::path::{Path, PathBuf};

const LIBRARY: &str = if cfg!(windows) { "nvrtc64_1??_0.dll" } else { "libnvrtc.so.1[0-9]" };
const BUILTINS: &str = if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" };
const SYSTEM_NAMES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};
/// Within a toolkit, or a conda environment.
const TOOLKIT_FOLDERS: [&str; 4] = ["lib64", "lib", "bin", "bin/x64"];
/// Within Python's packages: NVIDIA's wheels for CUDA 13 and 12, and torch on Windows.
const WHEEL_FOLDERS: [&str; 4] = ["nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/*", "torch/lib"];

/// The libraries to try, in order. A bare name is left to the system's loader.
pub(super) fn candidates() -> Box<dyn Iterator<Item = PathBuf>> {
    if let Some(chosen) = chosen_by_user() {
        return Box::new(if chosen.is_dir() { matches(&chosen, LIBRARY) } else { vec![chosen] }.into_iter());
    }
    Box::new(SYSTEM_NAMES.map(PathBuf::from).into_iter().chain(installed_libraries(LIBRARY)))
}

/// The files of this `pattern` in CUDA toolkits and in Python's packages, which are searched only once one is asked
/// for. `moe-dist` finds NCCL with it.
pub fn installed_libraries(pattern: &'static str) -> impl Iterator<Item = PathBuf> {
    let folders = std::iter::once_with(|| toolkit_folders().chain(wheel_folders())).flatten();
    folders.flat_map(move |folder| matches(&folder, pattern))
}

pub(super) fn chosen_by_user() -> Option<PathBuf> {
    variable("MOEKIT_NVRTC")
}

/// The companion libraries beside `library`, which NVRTC from a wheel cannot find by itself.
pub(super) fn builtins_beside(library: &Path) -> Vec<PathBuf> {
    library
        .parent()
        .filter(|folder| folder.is_dir())
        .map(|folder| matches(folder, BUILTINS))
        .unwrap_or_default()
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let usual = ["/usr/local", "/opt"].into_iter().flat_map(|parent| matches(Path::new(parent), "cuda*"));
    named.chain(usual).flat_map(|root| TOOLKIT_FOLDERS.map(|folder| root.join(folder)))
}

fn wheel_folders() -> impl Iterator<Item = PathBuf> {
    let listed = |name| {
        env::split_paths(&env::var_os(name).unwrap_or_default())
            .filter(|path| path.is_absolute())
            .collect::<Vec<_>>()
    };
    let mut prefixes: Vec<PathBuf> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).collect();
    prefixes.extend(listed("PATH").iter().filter_map(|folder| folder.parent().map(Path::to_owned)));
    if let Some(home) = dirs::home_dir() {
        prefixes.push(home.join(".local"));
        prefixes.extend(matches(&home, ".pyenv/versions/*"));
    }
    let packages = prefixes
        .into_iter()
        .flat_map(|prefix| {
            ["lib/python3*/*-packages", "Lib/site-packages"].map(|pattern| matches(&prefix, pattern))
        })
        .flatten();
    let packages = listed("PYTHONPATH").into_iter().chain(packages);
    packages.flat_map(|packages| WHEEL_FOLDERS.map(|pattern| matches(&packages, pattern))).flatten()
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Later versions first.
fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    let mut paths: Vec<PathBuf> = glob::glob(&pattern).into_iter().flatten().flatten().collect();
    paths.reverse();
    paths
}
