//! The tables and batches of the `bag`, `growth`, `job`, `options`, `serve`, `fresh` and `mark` cases.

use anyhow::Result;
use fastrand::Rng;
use hotrow::{Batch, Device, Placement, Pooling, Precision, Table, Tables, TablesBuilder, Tensor};
use rayon::prelude::*;

use super::bag_inputs::Rule;

/// In a ragged batch, one sample in this many (the last) has the longest bag.
const LONG_EVERY: usize = 1024;

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum ByTable<T> {
    Same(T),
    /// The tables take these in turn.
    Mixed(Vec<T>),
}

impl<T: Copy> ByTable<T> {
    fn of(&self, table: usize) -> T {
        match self {
            Self::Same(value) => *value,
            Self::Mixed(values) => values[table % values.len()],
        }
    }
}

#[derive(serde::Deserialize)]
pub struct Shape {
    pub tables: usize,
    rows: ByTable<u64>,
    dim: ByTable<usize>,
    pub batch: usize,
    bag: ByTable<usize>,
    /// Makes the bags ragged: a few are this long, and the others have from none to twice `bag` ids.
    longest: Option<usize>,
    alpha: f64,
    #[serde(default)]
    pub optimizer: Rule,
    /// The cache's share of the bytes of the weights, for tables in host memory.
    pub cache: Option<f64>,
    /// With a `cache`, tables of up to this many rows stay on the device.
    #[serde(default)]
    cached_above: u64,
    /// Whether the output has a row for each id. Each bag must then have one id.
    #[serde(default)]
    pub unpooled: bool,
    /// Whether the tables are keyed, and so are not told their rows.
    #[serde(default)]
    pub keyed: bool,
    /// How many of the host's cores a job may use, if not all.
    pub cores: Option<usize>,
    /// How many training steps warm a cache before it is measured.
    #[serde(default = "usual_warm_steps")]
    pub warm_steps: usize,
}

fn usual_warm_steps() -> usize {
    200
}

impl Shape {
    pub fn width(&self, table: usize) -> usize {
        self.dim.of(table)
    }

    pub fn rows(&self, table: usize) -> u64 {
        self.rows.of(table)
    }

    pub fn is_cached(&self, table: usize) -> bool {
        self.cache.is_some() && self.rows(table) > self.cached_above
    }

    /// How many columns of the output the first `tables` tables fill.
    pub fn columns(&self, tables: usize) -> usize {
        (0..tables).map(|table| self.width(table)).sum()
    }

    pub fn output(&self) -> [usize; 2] {
        if self.unpooled { [self.tables * self.batch, self.width(0)] } else { [self.batch, self.columns(self.tables)] }
    }

    /// How many ids a sample's bag of a table has. That is the same for every batch.
    pub fn length(&self, table: usize, sample: usize) -> usize {
        match self.longest {
            None => self.bag.of(table),
            Some(longest) if (sample + 1).is_multiple_of(LONG_EVERY) => longest,
            Some(_) => (sample * sample * sample + sample) % 1009 % (2 * self.bag.of(table) + 1),
        }
    }

    /// Where each bag starts among a batch's ids, and then their end.
    pub fn offsets(&self) -> Vec<usize> {
        let mut offsets = vec![0];
        (0..self.tables * self.batch)
            .for_each(|bag| offsets.push(offsets[bag] + self.length(bag / self.batch, bag % self.batch)));
        offsets
    }

    fn ids_of(&self, table: usize) -> usize {
        (0..self.batch).map(|sample| self.length(table, sample)).sum()
    }

    /// The id that is the most popular but for `rank` others.
    pub fn id_of_rank(&self, table: usize, rank: u64) -> u64 {
        (rank * 2_654_435_761 + table as u64 * 40_503) % self.rows(table)
    }

    /// The ids of batch `number`, table after table: a power law over scattered rows, plus `shift`.
    pub fn draw_ids(&self, number: usize, shift: i64) -> Vec<i64> {
        let draw = |table: usize| {
            let (rows, exponent) = (self.rows(table), 1.0 - self.alpha);
            let span = ((rows + 1) as f64).powf(exponent) - 1.0;
            let mut rng = Rng::with_seed(Rng::with_seed((number * self.tables + table) as u64).u64(..));
            (0..self.ids_of(table)).map(move |_| {
                let rank = (((span * rng.f64() + 1.0).powf(1.0 / exponent) - 1.0) as u64).min(rows - 1);
                self.id_of_rank(table, rank) as i64 + shift
            })
        };
        (0..self.tables).flat_map(draw).collect()
    }

    /// Uploads `count` batches, with `shift` added to every id.
    pub fn batches(&self, device: &Device, count: usize, shift: i64) -> Result<Vec<Batch>> {
        let offsets = Tensor::vector(device, &Vec::from_iter(self.offsets().into_iter().map(|offset| offset as i64)))?;
        let (each, mut batches) = (rayon::current_num_threads(), Vec::new());
        for first in (0..count).step_by(each) {
            let drawn: Vec<_> =
                (first..count.min(first + each)).into_par_iter().map(|number| self.draw_ids(number, shift)).collect();
            for ids in drawn {
                batches.push(Batch::new(self.batch, &Tensor::vector(device, &ids)?, &offsets));
            }
        }
        Ok(batches)
    }

    /// A builder for the case's tables, with no optimizer and no `cache_bytes`, that is told nothing of their batches.
    pub fn tables_builder(&self, device: &Device, precision: Precision) -> TablesBuilder {
        let table = |number: usize| {
            let placement = if self.is_cached(number) { Placement::Host } else { Placement::Device };
            let (name, width) = (number.to_string(), self.width(number));
            // The checks read rows before the first step, when a key's row reads zeros.
            let table = if self.keyed {
                Table::keyed(name, width).initial_bound(0.0)
            } else {
                Table::new(name, self.rows(number), width)
            };
            table.placement(placement).precision(precision)
        };
        let builder = Tables::builder(device).pooling(if self.unpooled { Pooling::None } else { Pooling::Sum });
        (0..self.tables).map(table).fold(builder, TablesBuilder::table)
    }

    /// The cache's share of the cached tables, whose rows take `row_bytes` for a width.
    pub fn cache_bytes(&self, row_bytes: impl Fn(usize) -> usize) -> u64 {
        let cached = (0..self.tables).filter(|&table| self.is_cached(table));
        let bytes: u64 = cached.map(|table| self.rows(table) * row_bytes(self.width(table)) as u64).sum();
        (self.cache.unwrap_or(0.0) * bytes as f64) as u64
    }

    /// A builder for the case's tables, with no optimizer, that knows the size of their batches.
    pub fn builder(&self, device: &Device, precision: Precision) -> TablesBuilder {
        let element_bytes = if precision == Precision::F32 { 4 } else { 2 };
        let builder =
            self.tables_builder(device, precision).cache_bytes(self.cache_bytes(|width| width * element_bytes));
        builder.ids_per_batch((0..self.tables).map(|table| self.ids_of(table)).sum())
    }
}
