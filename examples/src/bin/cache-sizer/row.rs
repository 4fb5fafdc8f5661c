//! What a row of the user's tables takes in the cache.

use anyhow::Result;
use clap::ValueEnum;
use hotrow::{Adagrad, Adam, Device, Optimizer, RowwiseAdagrad, Sgd, Table, Tables};
use hotrow_examples::precision::Stored;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct RowArguments {
    /// Weights in a row
    #[arg(long, default_value_t = 16)]
    dim: usize,
    /// How they are stored
    #[arg(long, value_enum, default_value = "f32")]
    precision: Stored,
    /// The optimizer, whose state is cached with its row [default: rowwise-adagrad, or none for int8 and int4]
    #[arg(long, value_enum)]
    optimizer: Option<Rule>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Rule {
    None,
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    PartialRowwiseAdam,
}

impl RowArguments {
    pub fn bytes(&self, device: &Device) -> Result<u64> {
        let usual = match self.precision {
            Stored::F32 | Stored::F16 | Stored::Bf16 => Rule::RowwiseAdagrad,
            Stored::Int8 | Stored::Int4 => Rule::None,
        };
        let optimizer: Option<Optimizer> = match self.optimizer.unwrap_or(usual) {
            Rule::None => None,
            Rule::Sgd => Some(Sgd::new(0.0).into()),
            Rule::Adagrad => Some(Adagrad::new(0.0).into()),
            Rule::RowwiseAdagrad => Some(RowwiseAdagrad::new(0.0).into()),
            Rule::Adam => Some(Adam::new(0.0).into()),
            Rule::PartialRowwiseAdam => Some(Adam::partial_rowwise(0.0).into()),
        };
        let name = "--dim and --precision";
        let builder = Tables::builder(device).table(Table::new(name, 1, self.dim).precision(self.precision.into()));
        let tables = optimizer.into_iter().fold(builder, |builder, optimizer| builder.optimizer(optimizer)).build()?;
        Ok(tables.bytes_per_row(name)? as u64)
    }
}
