//! The `state_dict` of a PyTorch module: a checkpoint's tensors, with scalars in place of its header.

use bytemuck::{Pod, bytes_of_mut};
use hotrow_backend::{Result, error};
use safetensors::Dtype;

use super::{Column, columns, tensors::TensorFile};
use crate::{Contents, LearningRate, files::check_version};

const NEWEST_VERSION: u32 = 3;

/// The values that a PyTorch state holds besides its tables' tensors.
#[derive(Clone, Copy, PartialEq)]
pub struct Scalars {
    /// See [`Contents::seed`].
    pub seed: u64,
    /// The step counter.
    pub steps: u64,
    /// The learning rate, which all the tables share.
    pub learning_rate: f64,
    /// The learning rate that the tables were built with. A state of version 1 does not record it.
    pub built_learning_rate: Option<f64>,
    /// The bound of the initial weights, which all the tables share.
    pub initial_bound: f64,
}

impl Scalars {
    /// The scalars of `contents`, whose tables must share one learning rate and one initial bound.
    pub fn of(contents: &Contents) -> Result<Self> {
        let first = contents.learning_rates.first();
        let learning_rate = first.map_or(0.0, |rate| rate.value);
        if contents.learning_rates.iter().any(|rate| rate.value != learning_rate) {
            return Err(error!(InvalidInput, "the tables differ in their learning rates, and a state holds one"));
        }
        let (built_learning_rate, initial_bound) =
            (first.and_then(|rate| rate.built), contents.tables[0].initial_bound);
        Ok(Self { seed: contents.seed, steps: contents.steps, learning_rate, built_learning_rate, initial_bound })
    }

    /// The learning rates that the tables of `ours` have after they load this state.
    pub fn resumed_rates(&self, ours: &Contents) -> Vec<LearningRate> {
        ours.learning_rates.iter().map(|rate| rate.resumed(self.rate())).collect()
    }

    fn rate(&self) -> LearningRate {
        LearningRate { value: self.learning_rate, is_own: false, built: self.built_learning_rate }
    }

    /// Reads the scalars under a file's prefix, and checks that they belong to the tables of `ours`.
    pub(super) fn read(file: &TensorFile<'_>, ours: &Contents) -> Result<Self> {
        let float = |name| scalar::<f32>(file, name, Dtype::F32).map(f64::from);
        check_version(&scalar::<i64>(file, "version", Dtype::I64)?.to_string(), NEWEST_VERSION)?;
        let scalars = Self {
            seed: scalar(file, "seed", Dtype::I64)?,
            steps: scalar(file, "steps", Dtype::I64)?,
            learning_rate: float("learning_rate")?,
            built_learning_rate: file.info("built_learning_rate").map(|_| float("built_learning_rate")).transpose()?,
            initial_bound: float("initial_bound")?,
        };
        ours.tables.iter().try_for_each(|table| scalars.check_are_those_of(file, &table.name)).map(|()| scalars)
    }

    /// Checks these scalars against `table`'s own copy. If several ranks saved a state together, its shared scalars may
    /// come from any rank.
    fn check_are_those_of(&self, file: &TensorFile<'_>, table: &str) -> Result<()> {
        let (name, mut packed) = (format!("{table}.scalars"), [0u64; 6]);
        if file.info(&name).is_some() {
            file.cursor(&name, Dtype::I64, &[packed.len()])?.read(file, bytes_of_mut(&mut packed))?;
        }
        let [seed, steps, built, rate, bound, ranks] = packed;
        let float = |bits: u64| f64::from(f32::from_bits(bits as u32));
        let (learning_rate, initial_bound) = (float(rate), float(bound));
        let own = Self { seed, steps, learning_rate, built_learning_rate: Some(float(built)), initial_bound };
        if ranks > 1 && own != *self {
            let advice = "give it to the module's `load_state_dict`";
            return Err(error!(
                InvalidInput,
                "its seed, steps or rate is of another rank than table {table:?}; {advice}"
            ));
        }
        Ok(())
    }

    /// What a checkpoint's header would say, if the tensors in `file` turn out to fit the tables of `ours`.
    pub(super) fn header(&self, file: &TensorFile<'_>, ours: &Contents) -> Result<Contents> {
        let mut stored = Contents { seed: self.seed, steps: self.steps, ..ours.clone() };
        stored.tables.iter_mut().for_each(|table| table.initial_bound = self.initial_bound);
        stored.learning_rates.fill(self.rate());
        match extra_moment(file, ours).filter(|_| ours.optimizer.is_some()) {
            Some(name) => {
                Err(error!(InvalidInput, "it has `{name}`, so it is of another optimizer than these tables'"))
            }
            None => Ok(stored),
        }
    }
}

/// A moment that a state has, and the optimizer of `ours` does not.
fn extra_moment(file: &TensorFile<'_>, ours: &Contents) -> Option<String> {
    ours.tables.iter().enumerate().find_map(|(position, table)| {
        let (known, moments) =
            (columns(ours, position), ["first", "second"].map(|which| format!("{}.{which}_moment", table.name)));
        moments.into_iter().find(|name| file.info(name).is_some() && known.iter().all(|column| column.name != *name))
    })
}

/// Whether a state has other moments than the optimizer of `ours` has.
pub(super) fn is_of_another_optimizer(file: &TensorFile<'_>, ours: &Contents) -> bool {
    let is_there =
        |column: &Column| file.info(&column.name).is_some_and(|found| found.shape.get(1) == column.shape(0).get(1));
    extra_moment(file, ours).is_some()
        || !(0..ours.tables.len()).all(|table| columns(ours, table)[1..].iter().all(is_there))
}

/// If `weight`, the tensor of the table called `table`, is part of a PyTorch state, returns the prefix of that state's
/// tensor names.
pub(super) fn prefix_of<'a>(file: &TensorFile<'_>, weight: &'a str, table: &str) -> Option<&'a str> {
    let has = |prefix: &str, name| file.info(&format!("{prefix}{name}")).is_some();
    let prefix = weight.strip_suffix(".weight")?.strip_suffix(table)?;
    ["version", "seed", "steps", "initial_bound"].into_iter().all(|name| has(prefix, name)).then_some(prefix)
}

fn scalar<T: Pod>(file: &TensorFile<'_>, name: &str, dtype: Dtype) -> Result<T> {
    let mut value = T::zeroed();
    file.cursor(name, dtype, &[])?.read(file, bytes_of_mut(&mut value))?;
    Ok(value)
}
