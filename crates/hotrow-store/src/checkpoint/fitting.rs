//! How the tables of a file may differ from the tables that it is loaded into.

use std::collections::BTreeMap;

use hotrow_backend::{Result, error};

use super::Saved;
use crate::{Contents, TableLayout, contents::differs};

/// The differences that the caller has allowed. More rows and another precision lose nothing trained, and are always allowed.
#[derive(Clone, Debug, Default)]
pub struct Fitting {
    /// Whether the file may have tables that the caller lacks.
    pub skips_extra_tables: bool,
    /// Whether the caller may have tables that the file lacks.
    pub keeps_missing_tables: bool,
    /// Whether the weights are taken alone.
    pub resets_optimizer: bool,
    /// Whether they are taken alone if the optimizers differ, because the tables are not to be trained.
    pub is_frozen: bool,
    /// The name in the file of each of the caller's tables that has another.
    pub saved_names: BTreeMap<String, String>,
}

/// The caller's tables as a file will leave them.
pub struct Fitted {
    /// Without the tables that the file lacks. It [is converted](Contents::is_converted) unless its tables and lookups are
    /// the file's.
    pub ours: Contents,
    /// The position among the file's tables of each of `ours`.
    pub sources: Vec<usize>,
    pub takes_state: bool,
}

impl Fitting {
    pub(super) fn saved_name_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.saved_names.get(name).map_or(name, |saved| saved)
    }

    /// Matches the tables of `saved` with `ours`. An error lists every mismatch.
    pub(super) fn fit(&self, saved: &Saved<'_>, ours: &Contents) -> Result<Fitted> {
        let (stored, mut mismatches) = (saved.contents(), Vec::new());
        for (name, saved_name) in &self.saved_names {
            let lacks = [(stored, saved_name, "the file has"), (ours, name, "these tables have")];
            let lacks = lacks.into_iter().filter(|(tables, name, _)| tables.position_of(name).is_none());
            let told = |(_, lacked, who)| format!("`rename` has {saved_name:?} to {name:?}, and {who} no {lacked:?}");
            mismatches.extend(lacks.filter(|_| saved.follows.is_none()).map(told));
        }
        let is_renamed = |name: &str| self.saved_names.values().any(|saved_name| saved_name == name);
        let source_of = |table: &TableLayout| {
            let is_taken = is_renamed(&table.name) && !self.saved_names.contains_key(&table.name);
            stored.position_of(self.saved_name_of(&table.name)).filter(|_| !is_taken)
        };
        let advice = |option: &str| if saved.follows.is_some() { String::new() } else { format!(" (see `{option}`)") };
        for table in ours.tables.iter().filter(|table| source_of(table).is_none() && !self.keeps_missing_tables) {
            mismatches.push(format!("it has no table {:?}{}", table.name, advice("keep_missing_tables` and `rename")));
        }
        let mut ours = Contents { lookups: ours.lookups.clone(), ..ours.only(|table| source_of(table).is_some()) };
        let sources = Vec::from_iter(ours.tables.iter().filter_map(source_of));
        let mut is_used = vec![self.skips_extra_tables; stored.tables.len()];
        let is_trained = ours.optimizer.is_some();
        ours.is_converted = stored.is_converted || stored.lookups.is_some() && stored.lookups != ours.lookups;
        for (own, &source) in ours.tables.iter_mut().zip(&sources) {
            let theirs = &stored.tables[source];
            is_used[source] = true;
            ours.is_converted |= (&theirs.name, theirs.rows, theirs.precision) != (&own.name, own.rows, own.precision);
            mismatches.extend(theirs.shape_mismatches(own, true));
            if saved.has_unwritten_rows(source) {
                mismatches.extend(take_unwritten_rows(own, theirs, stored.seed, is_trained)?);
            } else {
                own.copied_from = None;
            }
        }
        for (table, _) in stored.tables.iter().zip(is_used).filter(|(_, is_used)| !is_used) {
            mismatches.push(format!("it also has table {:?}{}", table.name, advice("skip_extra_tables")));
        }
        let both_train = is_trained && stored.optimizer.is_some() && !self.resets_optimizer;
        let other_optimizer = stored.optimizer_mismatch(&ours).filter(|_| both_train);
        let takes_state = both_train && other_optimizer.is_none();
        mismatches.extend(other_optimizer.filter(|_| !self.is_frozen).map(|how| how + &advice("reset_optimizer")));
        differs(mismatches)?;
        if sources.is_empty() && self.keeps_missing_tables {
            return Err(error!(InvalidInput, "it has none of these tables"));
        }
        // Adam's bias correction assumes that the moments have had `steps` steps, so fresh moments start from 0.
        (ours.seed, ours.steps) = (stored.seed, if is_trained && !takes_state { 0 } else { stored.steps });
        for (rate, &source) in ours.learning_rates.iter_mut().zip(&sources).filter(|_| takes_state) {
            *rate = stored.learning_rates.get(source).map_or(*rate, |&saved| rate.resumed(saved));
        }
        Ok(Fitted { ours, sources, takes_state })
    }
}

/// Has the rows that a file lacks read in `own` as they did in `theirs`. Returns why they cannot, if so.
fn take_unwritten_rows(
    own: &mut TableLayout,
    theirs: &TableLayout,
    seed: u64,
    is_trained: bool,
) -> Result<Vec<String>> {
    // A quantized table has no initial weights of its own.
    let is_converted = own.precision != theirs.precision && own.precision.is_quantized();
    if theirs.copied_from.is_none() && own.copied_from.is_none() && !is_converted {
        return Ok(theirs.initial_mismatches(own));
    }
    own.copied_from = theirs.copied_to(own.precision, seed)?;
    let refusal = || format!("its table {:?} is a copy for serving, and cannot be trained", theirs.name);
    Ok(Vec::from_iter(is_trained.then(refusal)))
}
