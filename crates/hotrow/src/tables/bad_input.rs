//! Putting into words what kernels have found wrong with a batch.

use std::sync::Arc;

use hotrow_backend::{
    Row,
    records::{BAD_GRADIENT, BAD_OFFSET, BAD_ROW, BAD_WEIGHT, Fault, SKIPPED_ID},
};
use parking_lot::Mutex;

use super::{Catalog, Table};
use crate::{Error, error, home::Store};

/// The ids that were skipped since the caller last asked: a description of the first, and their number.
#[derive(Clone, Default)]
pub struct Skipped(Arc<Mutex<Option<(String, u64)>>>);

impl Skipped {
    pub fn take(&self) -> Option<String> {
        let (first, count) = self.0.lock().take()?;
        Some(format!("{count} ids were outside their tables, and were skipped. The first: {first}"))
    }
}

/// Returns a function that turns a fault of these tables into an error. A skipped id is none, and goes to `skipped`.
pub fn describer(
    catalog: &Arc<Catalog>,
    store: Option<&Store>,
    allows_padding: bool,
    skipped: &Skipped,
) -> impl Fn(&Fault) -> Option<Error> + use<> {
    let (catalog, skipped, unfetched) =
        (catalog.clone(), skipped.clone(), store.map(|store| store.unfetched().clone()));
    move |fault| match fault.kind {
        BAD_ROW => {
            let (row, cause) = (catalog.describe_row(Row(fault.value)), unfetched.as_ref()?.cause());
            Some(error!(Io, "{row} could not be read, so the batch changed no row: {cause}"))
        }
        SKIPPED_ID => {
            let first = || (describe_bad_id(&catalog, fault), 0);
            skipped.0.lock().get_or_insert_with(first).1 += u64::from(fault.skipped);
            None
        }
        BAD_GRADIENT => Some(error!(InvalidInput, "element {} of `gradient` is not finite", fault.position)),
        BAD_WEIGHT => Some(error!(InvalidInput, "the weight at position {} is not finite", fault.position)),
        BAD_OFFSET => Some(error!(InvalidInput, "{}", describe_bad_offset(&catalog, fault, allows_padding))),
        _ => Some(error!(InvalidInput, "{}", describe_bad_id(&catalog, fault))),
    }
}

fn table_of<'a>(catalog: &'a Catalog, fault: &Fault) -> &'a Table {
    &catalog.entries[catalog.features[fault.feature as usize]].table
}

fn describe_bad_id(catalog: &Catalog, fault: &Fault) -> String {
    let (Fault { position, feature, samples: sample, .. }, id) = (fault, fault.value as i64);
    let Table { name, rows, .. } = table_of(catalog, fault);
    format!(
        "id {id} at position {position} (feature {feature}, sample {sample}) is outside table {name:?}, which has {rows} rows"
    )
}

fn describe_bad_offset(catalog: &Catalog, fault: &Fault, allows_padding: bool) -> String {
    let (&Fault { position, bag, samples: sample, ids, feature, bags, .. }, offset) = (fault, fault.value as i64);
    if position == bags && !allows_padding && (0..ids.into()).contains(&offset) {
        return format!(
            "the last offset is {offset} of {ids} ids; it must end the last bag, so there is one more offset than \
             there are bags"
        );
    }
    format!(
        "bag {bag} (table {:?}, feature {feature}, sample {sample}) has offset {offset} at position {position}; \
         offsets must start at 0, never fall, and not pass the {ids} ids",
        table_of(catalog, fault).name
    )
}
