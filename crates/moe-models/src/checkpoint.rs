//! From a checkpoint's files to a layer.

use std::path::{Path, PathBuf};

use moe_core::{Backend, DType, Error, ErrorKind, Layer, Result, Tensor, convert_into};

use crate::config::Config;
use crate::family::ExpertNames;
use crate::file_error;
use crate::shards::Shards;

type Fetch = dyn Fn(&[&str]) -> Result<Option<PathBuf>> + Send + Sync;

/// Where a checkpoint's files come from.
pub(crate) struct Source {
    name: PathBuf,
    fetch: Box<Fetch>,
}

impl Source {
    pub fn require(&self, files: &[&str]) -> Result<PathBuf> {
        (self.fetch)(files)?.ok_or_else(|| {
            let only_pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json"]
                .iter()
                .any(|file| self.name.join(file).exists());
            let advice = if only_pickles && files.len() > 1 {
                "; .bin weights cannot be read, so convert them to safetensors"
            } else {
                ""
            };
            file_error(&self.name, format!("there is no {}{advice}", files.join(" or ")))
        })
    }
}

/// A checkpoint whose `config.json` has been read. The families are `granitemoe` and `mixtral`.
pub struct Checkpoint {
    source: Source,
    config: Config,
}

impl Checkpoint {
    /// The checkpoint in `folder`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        if !folder.metadata().map_err(|error| file_error(&folder, error))?.is_dir() {
            return Err(file_error(&folder, "it is a file; give the folder that holds config.json"));
        }
        let name = folder.clone();
        Self::with_fetcher(name, move |files| {
            Ok(files.iter().map(|file| folder.join(file)).find(|path| path.exists()))
        })
    }

    /// A checkpoint whose files are fetched as they are needed, from a hub for example. Errors call it `name`.
    ///
    /// `fetch` gets file names that are alternatives, and returns the path of any one of them, ending in
    /// that name, or `None` if the checkpoint has none.
    pub fn with_fetcher(
        name: impl Into<PathBuf>,
        fetch: impl Fn(&[&str]) -> Result<Option<PathBuf>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let source = Source { name: name.into(), fetch: Box::new(fetch) };
        Ok(Self { config: Config::read(&source.require(&["config.json"])?)?, source })
    }

    /// The family, as `config.json` names it.
    pub fn model_type(&self) -> &str {
        self.config.family.model_type
    }

    /// The MoE block of layer number `layer`, in `dtype`, or else in that of its experts' weights.
    pub fn load<B: Backend>(&self, device: &B, layer: usize, dtype: Option<DType>) -> Result<Layer<B>> {
        let Config { family, layers, hidden, width, experts, gate, activation } = self.config;
        let refuse = |message| Err(Error::new(ErrorKind::InvalidArgument, "load", message));
        if layer >= layers {
            return refuse(format!(
                "`layer` is {layer}, but {} has the layers 0 to {}",
                self.source.name.display(),
                layers - 1
            ));
        }
        if let Some(dtype) = dtype.filter(|dtype| !matches!(dtype, DType::F32 | DType::F16 | DType::BF16)) {
            return refuse(format!("`dtype` is {dtype}, expected f32 or f16 or bf16"));
        }

        let mut shards = Shards::open(&self.source)?;
        // A model saved without its language head has no `model.` before its names.
        let candidates = ["model.", ""]
            .into_iter()
            .flat_map(|root| family.namings.iter().map(move |naming| (root, naming)));
        let blocks: Vec<_> = candidates
            .map(|(root, naming)| (format!("{root}layers.{layer}.{}.", naming.block), naming))
            .collect();
        let (block, naming) = blocks
            .iter()
            .find(|(block, naming)| shards.contains(&format!("{block}{}", naming.router)))
            .unwrap_or(&blocks[0]);
        let router = Stack { shape: vec![experts, hidden], block, parts: Parts::Whole(naming.router) };
        let (gate_up, down) = match naming.experts {
            ExpertNames::Stacked { gate_up, down } => (Parts::Whole(gate_up), Parts::Whole(down)),
            ExpertNames::Separate { gate, up, down } => {
                (Parts::PerExpert(vec![gate, up]), Parts::PerExpert(vec![down]))
            }
        };
        let gate_up = Stack { shape: vec![experts, 2 * width, hidden], block, parts: gate_up };
        let down = Stack { shape: vec![experts, hidden, width], block, parts: down };

        // Nothing is allocated until the files are known to hold what the config promises.
        let [router_dtype, stored, _] =
            [router.check(&mut shards)?, gate_up.check(&mut shards)?, down.check(&mut shards)?];
        let mut load = |stack: Stack<'_>, own| stack.load(device, &mut shards, dtype.unwrap_or(own));
        Layer::new(load(router, router_dtype)?, gate, load(gate_up, stored)?, load(down, stored)?, activation)
    }
}

/// One tensor of a layer, and the tensors on disk that make it up.
struct Stack<'a> {
    shape: Vec<usize>,
    /// What their names start with.
    block: &'a str,
    parts: Parts,
}

enum Parts {
    Whole(&'static str),
    /// Each expert's matrix is these, one below the other.
    PerExpert(Vec<&'static str>),
}

impl Stack<'_> {
    /// The shape of each part, and their names in the order of their elements.
    fn pieces(&self) -> (Vec<usize>, Box<dyn Iterator<Item = String> + '_>) {
        let block = self.block;
        match &self.parts {
            Parts::Whole(name) => (self.shape.clone(), Box::new(std::iter::once(format!("{block}{name}")))),
            Parts::PerExpert(names) => {
                let of_expert =
                    move |expert| names.iter().map(move |name| format!("{block}experts.{expert}.{name}"));
                (
                    vec![self.shape[1] / names.len(), self.shape[2]],
                    Box::new((0..self.shape[0]).flat_map(of_expert)),
                )
            }
        }
    }

    /// Returns the dtype of the first part.
    fn check(&self, shards: &mut Shards<'_>) -> Result<DType> {
        let (shape, names) = self.pieces();
        let dtypes = names
            .map(|name| shards.file_of(&name)?.expect_weight(&name, &shape))
            .collect::<Result<Vec<_>>>()?;
        Ok(dtypes[0])
    }

    fn load<B: Backend>(&self, device: &B, shards: &mut Shards<'_>, dtype: DType) -> Result<Tensor<B>> {
        if let Parts::Whole(name) = self.parts {
            let name = format!("{}{name}", self.block);
            return shards.file_of(&name)?.load(device, &name, dtype);
        }
        // Each part is unmapped once it is copied, so memory holds the weights only once.
        let (shape, names) = self.pieces();
        let mut stack = Tensor::empty(device, dtype, &[self.shape[0] * self.shape[1], self.shape[2]])?;
        for (index, name) in names.enumerate() {
            let part = shards.file_of(&name)?.load_as_stored(device, &name)?;
            convert_into(device, stack.view_mut().narrow(0, index * shape[0], shape[0])?, &part)?;
        }
        stack.reshape(&self.shape)
    }
}
