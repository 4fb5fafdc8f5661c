//! The checked shape of a set of tables: which rows have which keys, and which features read them.

use std::{collections::HashMap, ops::Range};

use hotrow_backend::{
    Launcher, RowFormat,
    kernel::{Layout, Rule},
    records::{BAD_OFFSET, Fault, Feature, NONE, TableEntry},
};

use super::{Optimizer, Placement, Pooling, Table};
use crate::{
    Result,
    error::{ensure, error},
};

const MOST_ROWS: u64 = 1 << 48;
const MOST_WIDTH: usize = 16_384;
const MOST_FEATURES: usize = 32_768;
/// Slots have 32 bits.
const MOST_DEVICE_ROWS: u64 = NONE as u64 - 1;
/// GPUs may flush smaller values to zero, and backends would then disagree.
const SMALLEST_SETTING: f32 = 1e-30;

/// A table and its place.
pub struct Entry {
    pub table: Table,
    pub group: usize,
    /// Its rows among its group's.
    pub rows: Range<u64>,
}

/// The tables that share a width and a placement.
pub struct GroupShape {
    pub placement: Placement,
    pub format: RowFormat,
    pub keys: Range<u64>,
    /// Its part of [`Catalog::entries`].
    pub tables: Range<usize>,
    /// Its part of the features, in key order.
    pub features: Range<usize>,
}

impl GroupShape {
    pub fn rows(&self) -> u64 {
        self.keys.end - self.keys.start
    }
}

pub struct Catalog {
    /// In key order.
    pub entries: Vec<Entry>,
    pub groups: Vec<GroupShape>,
    /// The entry that each feature reads, in batch order.
    pub features: Vec<usize>,
    by_name: HashMap<String, usize>,
}

fn check_rate(rate: f32, whose: &str) -> Result<()> {
    ensure!(
        rate >= 0.0 && rate.is_finite(),
        InvalidInput,
        "the learning rate of {whose} is {rate}, and must be finite and not negative"
    );
    Ok(())
}

fn check_table(Table { name, rows, width, learning_rate, initial_bound: bound, .. }: &Table) -> Result<()> {
    ensure!(
        *rows > 0 && *width > 0,
        InvalidInput,
        "table {name:?} has {rows} rows of width {width}; both must be at least 1"
    );
    ensure!(*rows <= MOST_ROWS, Limit, "table {name:?} has {rows} rows, and the limit is {MOST_ROWS}");
    ensure!(*width <= MOST_WIDTH, Limit, "table {name:?} has width {width}, and the limit is {MOST_WIDTH}");
    let usable = *bound == 0.0 || (SMALLEST_SETTING..=f32::MAX).contains(bound);
    ensure!(
        usable,
        InvalidInput,
        "the initial bound of table {name:?} is {bound}, and must be 0, or finite and at least 1e-30"
    );
    learning_rate.map_or(Ok(()), |rate| check_rate(rate, &format!("table {name:?}")))
}

/// Checks the optimizer, and returns the words of state that it keeps for a row.
fn state_words(optimizer: Optimizer) -> Result<u32> {
    check_rate(optimizer.learning_rate, "the optimizer")?;
    let Rule::RowwiseAdagrad { epsilon } = optimizer.rule else { return Ok(0) };
    ensure!(
        (SMALLEST_SETTING..=f32::MAX).contains(&epsilon),
        InvalidInput,
        "`epsilon` is {epsilon}, and must be finite and at least 1e-30"
    );
    Ok(1)
}

impl Catalog {
    /// With no `features`, each table has one, in the order given.
    pub fn new(mut tables: Vec<Table>, mut features: Vec<String>, optimizer: Option<Optimizer>) -> Result<Self> {
        ensure!(!tables.is_empty(), InvalidInput, "there must be at least one table");
        let state = optimizer.map_or(Ok(0), state_words)?;
        if features.is_empty() {
            features = tables.iter().map(|table| table.name.clone()).collect();
        }
        let count = features.len().max(tables.len());
        ensure!(
            count <= MOST_FEATURES,
            Limit,
            "there are {count} features or tables, and the limit is {MOST_FEATURES}"
        );

        let mut catalog =
            Self { entries: Vec::new(), groups: Vec::new(), features: Vec::new(), by_name: HashMap::new() };
        tables.sort_by_key(|table| (table.placement, table.width));
        for table in tables {
            let name = &table.name;
            ensure!(
                optimizer.is_some() || table.learning_rate.is_none(),
                InvalidInput,
                "table {name:?} has a learning rate, but there is no optimizer"
            );
            catalog.add(table, state)?;
        }
        catalog.features = features.iter().map(|name| catalog.number_of(name)).collect::<Result<_>>()?;
        let mut sorted = catalog.features.clone();
        sorted.sort_unstable();
        for (number, entry) in catalog.entries.iter().enumerate() {
            ensure!(
                sorted.binary_search(&number).is_ok(),
                InvalidInput,
                "no feature reads table {:?}",
                entry.table.name
            );
        }
        let features_before = |table: usize| sorted.partition_point(|&read| read < table);
        for group in &mut catalog.groups {
            group.features = features_before(group.tables.start)..features_before(group.tables.end);
        }
        Ok(catalog)
    }

    fn add(&mut self, table: Table, state: u32) -> Result<()> {
        check_table(&table)?;
        let (name, number, format) = (&table.name, self.entries.len(), RowFormat { width: table.width as u32, state });
        ensure!(self.by_name.insert(name.clone(), number).is_none(), InvalidInput, "two tables are called {name:?}");
        let most_rows = if table.placement == Placement::Device { MOST_DEVICE_ROWS } else { u64::MAX };
        ensure!(
            table.rows <= most_rows,
            Limit,
            "table {name:?} has {} rows, and the limit on a device is {most_rows}",
            table.rows
        );

        let joins = |group: &GroupShape| {
            (group.placement, group.format) == (table.placement, format) && group.rows() + table.rows <= most_rows
        };
        if !self.groups.last().is_some_and(joins) {
            let (placement, key) = (table.placement, self.end_key());
            self.groups.push(GroupShape { placement, format, keys: key..key, tables: number..number, features: 0..0 });
        }
        let group = self.groups.len() - 1;
        let shape = &mut self.groups[group];
        let rows = shape.rows()..shape.rows() + table.rows;
        shape.keys.end += table.rows;
        shape.tables.end += 1;
        self.entries.push(Entry { table, group, rows });
        Ok(())
    }

    fn end_key(&self) -> u64 {
        self.groups.last().map_or(0, |group| group.keys.end)
    }

    pub fn number_of(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| error!(InvalidInput, "there is no table called {name:?}"))
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        Ok(&self.entries[self.number_of(name)?])
    }

    /// Puts the shape on the device, with every key raised by `key_shift`.
    pub fn upload(&self, launcher: &Launcher, pooling: Pooling, learning_rate: f32, key_shift: u64) -> Result<Layout> {
        let first_key = |entry: &Entry| key_shift + self.groups[entry.group].keys.start + entry.rows.start;
        let mut output_width = 0;
        let feature = |(index, &number): (usize, &usize)| {
            let entry = &self.entries[number];
            let (column, width) = (output_width, entry.table.width as u32);
            output_width += width;
            Feature {
                first_key: first_key(entry),
                rows: entry.table.rows,
                first_slot: if entry.table.placement == Placement::Device { entry.rows.start as u32 } else { NONE },
                column,
                width,
                group: entry.group as u32,
                first_chunk: 0,
                index: index as u32,
            }
        };
        let features: Vec<_> = self.features.iter().enumerate().map(feature).collect();
        let mut grouped = features.clone();
        grouped.sort_by_key(|feature| feature.first_key);
        grouped.iter_mut().fold(0, |chunks, feature| {
            feature.first_chunk = chunks;
            chunks + feature.width.div_ceil(4)
        });
        let table = |entry: &Entry| {
            let learning_rate = entry.table.learning_rate.unwrap_or(learning_rate);
            TableEntry { first_key: first_key(entry), learning_rate, padding: 0 }
        };
        let group_keys = self.groups.iter().map(|group| group.keys.start).chain([self.end_key()]);
        let group_keys: Vec<_> = group_keys.map(|key| key + key_shift).collect();
        Ok(Layout {
            features: launcher.allocate_from("the features", &features)?,
            grouped_features: launcher.allocate_from("the features", &grouped)?,
            grouped,
            tables: launcher
                .allocate_from("the list of tables", &self.entries.iter().map(table).collect::<Vec<_>>())?,
            group_keys: launcher.allocate_from("the list of tables", &group_keys)?,
            groups: self.groups.len(),
            end_key: key_shift + self.end_key(),
            output_width: output_width as usize,
            mean: pooling == Pooling::Mean,
        })
    }

    /// Puts a bad id or offset into words.
    pub fn describe(&self, &Fault { kind, value, position, bag, samples, ids, .. }: &Fault) -> String {
        let (value, feature, sample) = (value as i64, bag / samples.max(1), bag % samples.max(1));
        let Table { name, rows, .. } = &self.entries[self.features[feature as usize]].table;
        if kind == BAD_OFFSET {
            return format!(
                "bag {bag} (table {name:?}, feature {feature}, sample {sample}) has offset {value} at position \
                 {position}; offsets must start at 0, never fall, and not pass the {ids} ids"
            );
        }
        format!(
            "id {value} at position {position} (feature {feature}, sample {sample}) is outside table {name:?}, which has {rows} rows"
        )
    }
}
