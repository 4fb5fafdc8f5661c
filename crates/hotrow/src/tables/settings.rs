//! The settings that are saved with the rows and can change between steps: the seed and the learning rates.

use hotrow_backend::records::TableEntry;
use hotrow_store::{Contents, LearningRate};

use super::{Catalog, Entry, Optimizer};
use crate::{
    Result,
    pipeline::{Pipeline, no_optimizer},
};

pub struct Settings {
    pub seed: u64,
    optimizer: Option<Optimizer>,
    /// One for each table of the catalog, or none without an optimizer.
    rates: Vec<LearningRate>,
    /// The host's copy of what the update kernel reads of each table.
    entries: Vec<TableEntry>,
}

impl Settings {
    pub fn new(catalog: &Catalog, optimizer: Option<Optimizer>, seed: u64) -> Self {
        let rate = |Entry { table, .. }: &Entry| {
            let value = table.learning_rate.unwrap_or(optimizer?.learning_rate).into();
            Some(LearningRate { value, is_own: table.learning_rate.is_some(), built: Some(value) })
        };
        let rates = catalog.entries.iter().filter_map(rate).collect();
        Self { seed, optimizer, rates, entries: catalog.table_entries() }
    }

    pub fn optimizer(&self) -> Result<Optimizer> {
        self.optimizer.ok_or_else(no_optimizer)
    }

    /// Takes another optimizer of the same kind, whose rate every table then follows.
    #[cfg(feature = "binding")]
    pub fn replace_optimizer(&mut self, pipeline: &mut Pipeline, optimizer: Optimizer) -> Result<()> {
        optimizer.check()?;
        crate::ensure!(optimizer.kind() == self.optimizer()?.kind(), InvalidInput, "the optimizer is of another kind");
        let shared = (optimizer.learning_rate.into(), false);
        if self.rates.iter().any(|rate| (rate.value, rate.is_own) != shared) {
            self.change_rates(pipeline, |rates| rates.iter_mut().for_each(|rate| (rate.value, rate.is_own) = shared))?;
        }
        self.optimizer = Some(optimizer);
        pipeline.set_rule(optimizer.rule, optimizer.adds_epsilon_first);
        Ok(())
    }

    /// Each table's learning rate, in the catalog's order.
    pub fn rates(&self) -> Result<&[LearningRate]> {
        self.optimizer().map(|_| &self.rates[..])
    }

    /// The tables as a file would describe them, with no step counted.
    pub fn contents(&self, catalog: &Catalog) -> Contents {
        catalog.contents(self.optimizer, self.seed, &self.rates)
    }

    /// Takes the seed and the step count of `contents`, and the learning rates of the tables that it has.
    pub fn resume(&mut self, catalog: &Catalog, pipeline: &mut Pipeline, contents: &Contents) -> Result<()> {
        self.seed = contents.seed;
        pipeline.set_steps(contents.steps)?;
        pipeline.seed_keys(contents.seed)?;
        if self.optimizer.is_none() {
            return Ok(());
        }
        for (stored, (table, &rate)) in contents.tables.iter().zip(&contents.learning_rates).enumerate() {
            let number = catalog.number_of(&table.name)?;
            (self.rates[number], self.entries[number].noise_salt) = (rate, contents.initializer(stored).noise_salt());
        }
        self.upload_rates(pipeline)
    }

    /// Changes the learning rates for the backward passes that are queued after this.
    pub fn change_rates(&mut self, pipeline: &mut Pipeline, change: impl FnOnce(&mut [LearningRate])) -> Result<()> {
        pipeline.check_usable()?;
        self.optimizer()?;
        change(&mut self.rates);
        pipeline.note_change();
        self.upload_rates(pipeline)
    }

    fn upload_rates(&mut self, pipeline: &Pipeline) -> Result<()> {
        self.entries.iter_mut().zip(&self.rates).for_each(|(entry, rate)| entry.learning_rate = rate.value as f32);
        pipeline.set_table_entries(&self.entries)
    }
}
