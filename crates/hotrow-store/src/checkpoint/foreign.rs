//! Safetensors files that do not describe their tables, and so are read as the caller's tables suggest: a PyTorch state of
//! hotrow's own module, or *plain weights* that another program wrote.

use hotrow_backend::{Encoding, Result, error};
use safetensors::Dtype;

use super::{
    Fitting,
    file::{Kind, TablesFile},
    ids_name,
    state::{self, Scalars},
    tensors::TensorFile,
};
use crate::{Contents, TableLayout};

/// Finds the tables of `ours` in a file.
pub fn open<'a>(mut file: TensorFile<'a>, ours: &Contents, fitting: &Fitting) -> Result<TablesFile<'a>> {
    let wanted = ours.renamed(|name| fitting.saved_name_of(name).into());
    let (mut names, mut mismatches) = (Vec::new(), Vec::new());
    for (table, found) in wanted.tables.iter().zip(candidates(&file, &wanted)) {
        let table = &table.name;
        match &found[..] {
            [name] => names.push((table, name.clone())),
            [] if fitting.keeps_missing_tables => {}
            [] => mismatches.push(format!("it has no tensor for table {table:?}, such as `{table}.weight`")),
            [one, other, ..] => mismatches.push(format!("both `{one}` and `{other}` could be table {table:?}")),
        }
    }
    let mut stored = wanted.only(|table| names.binary_search_by(|(name, _)| (*name).cmp(&table.name)).is_ok());
    let names = Vec::from_iter(names.into_iter().map(|(_, name)| name));
    let prefix = names.first().and_then(|name| state::prefix_of(&file, name, &stored.tables[0].name));
    if let Some(prefix) = prefix.filter(|_| mismatches.is_empty()) {
        file.prefix = prefix.into();
        if fitting.resets_optimizer || fitting.is_frozen && state::is_of_another_optimizer(&file, &stored) {
            (stored.optimizer, stored.learning_rates) = (None, Vec::new());
        }
        // Tables with no optimizer read a dense state as plain weights, which may then be of another precision.
        if stored.optimizer.is_some() || (0..names.len()).any(|table| file.info(&ids_name(&stored, table)).is_some()) {
            return Scalars::read(&file, &stored).and_then(|scalars| of_state(file, scalars, &stored));
        }
        file.prefix.clear();
    }
    for (table, name) in stored.tables.iter_mut().zip(&names) {
        match encoding_of(&file, name, table) {
            Ok(encoding) => table.precision = encoding,
            Err(mismatch) => mismatches.push(mismatch),
        }
    }
    if !mismatches.is_empty() {
        return Err(error!(InvalidInput, "{}", mismatches.join("; ")));
    }
    let stored = Contents { steps: 0, optimizer: None, learning_rates: Vec::new(), ..stored };
    Ok(TablesFile { file, stored, kind: Kind::Plain(names) })
}

pub fn of_state<'a>(file: TensorFile<'a>, scalars: Scalars, ours: &Contents) -> Result<TablesFile<'a>> {
    let stored = scalars.header(&file, ours)?;
    stored.check_is_sound()?;
    Ok(TablesFile { file, stored, kind: Kind::State { is_version_1: scalars.built_learning_rate.is_none() } })
}

/// The tensors that could be each table's: `NAME.weight` or `NAME`, or else those that end in `.NAME.weight`. If there is only
/// one table, `weight` will do too.
fn candidates(file: &TensorFile<'_>, ours: &Contents) -> Vec<Vec<String>> {
    let mut prefixed = vec![Vec::new(); ours.tables.len()];
    for name in file.metadata.offset_keys() {
        let stem = name.strip_suffix(".weight").unwrap_or_default();
        let tables = stem.match_indices('.').filter_map(|(dot, _)| ours.position_of(&stem[dot + 1..]));
        tables.for_each(|table| prefixed[table].push(name.clone()));
    }
    let find = |(TableLayout { name: table, .. }, prefixed): (&TableLayout, Vec<String>)| {
        let present =
            |names: &[&str]| names.iter().filter(|name| file.info(name).is_some()).map(|&name| name.into()).collect();
        let (weight, lone) = (format!("{table}.weight"), if ours.tables.len() == 1 { &["weight"][..] } else { &[] });
        let choices: [Vec<String>; 3] = [present(&[&weight, table]), prefixed, present(lone)];
        choices.into_iter().find(|names| !names.is_empty()).unwrap_or_default()
    };
    ours.tables.iter().zip(prefixed).map(find).collect()
}

/// The precision of the tensor called `name`, or else why it cannot be `table`'s weights.
fn encoding_of(file: &TensorFile<'_>, name: &str, table: &TableLayout) -> Result<Encoding, String> {
    let (tensor, table_name) = (file.info(name).ok_or_else(|| format!("it has no `{name}`"))?, &table.name);
    if table.is_keyed() {
        return Err(format!("`{name}` has weights alone, and table {table_name:?} is keyed, so it needs their keys"));
    }
    let (given, shape) = (&tensor.shape, [table.rows as usize, table.width as usize]);
    match tensor.dtype {
        _ if *given != shape => Err(format!("`{name}` has shape {given:?}, and table {table_name:?} has {shape:?}")),
        Dtype::F32 => Ok(Encoding::F32),
        Dtype::F16 => Ok(Encoding::F16),
        Dtype::BF16 => Ok(Encoding::Bf16),
        other => Err(format!("`{name}` is {other}, and weights must be F32, F16 or BF16")),
    }
}
