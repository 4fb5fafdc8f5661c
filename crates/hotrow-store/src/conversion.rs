//! Giving rows another precision, be they stored or never written.

use hotrow_backend::{Encoding, Key, Result, RowFormat, error, host, init::Initializer};
use rayon::prelude::*;

use crate::{Contents, Source, TableLayout};

/// The fewest rows that one thread converts at a time.
pub const TASK_ROWS: usize = 128;

/// Turns the weights of one table's rows from one encoding into another.
pub struct Converter {
    from: Encoding,
    to: Encoding,
    weights: Vec<f32>,
}

impl Converter {
    pub fn new(from: Encoding, to: RowFormat) -> Self {
        Self { from, to: to.encoding, weights: vec![0.0; if from == to.encoding { 0 } else { to.width as usize }] }
    }

    /// Fills `converted` with the weights at the start of `row`. If it cannot hold them, this returns why, as
    /// [`Encoding::refusal`] does.
    pub fn convert(&mut self, row: &[u32], converted: &mut [u32]) -> Result<(), &'static str> {
        // Quantizing a quantized row again could change it.
        if self.from == self.to {
            converted.copy_from_slice(&row[..converted.len()]);
            return Ok(());
        }
        self.from.decode(row, 0, &mut self.weights);
        self.to.refusal(&self.weights).map_or(Ok(()), Err)?;
        self.to.encode(&self.weights, converted);
        Ok(())
    }
}

/// The weights of a table's rows that were never written.
#[derive(Clone)]
pub struct Unwritten {
    initializer: Initializer,
    /// The precisions of the tables that they were copied through, the first first.
    earlier: Vec<Encoding>,
}

impl Unwritten {
    /// Writes the weights of `key` into zeroed words.
    pub fn fill(&self, key: Key, format: RowFormat, words: &mut [u32]) {
        let Some(&first) = self.earlier.first() else { return self.initializer.fill(key, format, words) };
        let (mut from, room) = (first, |encoding| vec![0; RowFormat { encoding, ..format }.words() as usize]);
        let mut row = room(first);
        self.initializer.fill(key, RowFormat { encoding: first, ..format }, &mut row);
        for &encoding in self.earlier[1..].iter().chain([&format.encoding]) {
            let mut converted = room(encoding);
            // `copied_to` has checked the range, so only a forged file is refused here, and then reads zeros.
            _ = Converter::new(from, RowFormat { encoding, ..format }).convert(&row, &mut converted);
            (from, row) = (encoding, converted);
        }
        words.copy_from_slice(&row);
    }

    /// The packed rows of `keys`, with zero state.
    pub fn rows(&self, keys: &[Key], format: RowFormat) -> Result<Vec<u32>> {
        let mut words = vec![0; keys.len() * format.packed_pitch()];
        let rows = words.par_chunks_mut(format.packed_pitch()).zip(keys).with_min_len(TASK_ROWS);
        host::threads()?
            .install(|| rows.for_each(|(row, &key)| self.fill(key, format, &mut row[..format.words() as usize])))?;
        Ok(words)
    }
}

impl TableLayout {
    /// Its rows that were never written.
    pub fn unwritten(&self, seed: u64) -> Unwritten {
        let Some(source) = &self.copied_from else {
            return Unwritten { initializer: self.initializer(seed), earlier: Vec::new() };
        };
        let mut unwritten = source.table.unwritten(source.seed);
        unwritten.earlier.push(source.table.precision);
        unwritten
    }

    /// The [`Self::copied_from`] of a copy of it that has `precision`, which is quantized or is not its own.
    pub fn copied_to(&self, precision: Encoding, seed: u64) -> Result<Option<Box<Source>>> {
        if precision == self.precision || self.is_keyed() {
            return Ok(self.copied_from.clone());
        }
        let copies =
            Vec::from_iter(std::iter::successors(Some(self), |table| Some(&table.copied_from.as_ref()?.table)));
        let reach = |table: &&Self| table.initial_bound * f64::from(table.initial_distribution.reach());
        if copies.iter().map(reach).any(|reach| reach > precision.largest().into()) {
            return Err(error!(
                InvalidInput,
                "the initial weights of table {:?} are out of the range of {precision:?}", self.name
            ));
        }
        if copies.len() > Source::MOST_COPIES {
            return Err(error!(Limit, "table {:?} has changed its precision {} times", self.name, Source::MOST_COPIES));
        }
        Ok(Some(Box::new(Source { seed, table: Self { number: None, ..self.clone() } })))
    }
}

impl Contents {
    /// These tables with their weights alone, in `precision` if that is given.
    pub fn for_serving(&self, precision: Option<Encoding>) -> Result<Self> {
        let mut served = Self { optimizer: None, learning_rates: Vec::new(), built_seed: None, ..self.clone() };
        for table in &mut served.tables {
            if let Some(precision) = precision.filter(|&precision| precision != table.precision) {
                table.copied_from = table.copied_to(precision, self.seed)?;
                (table.precision, table.initial_bound, table.origin) = (precision, 0.0, None);
                table.initial_distribution = Default::default();
            }
        }
        Ok(served)
    }
}
